"""Muon and NorMuon: momentum, with its singular values made equal."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mylib._core import checks, dtypes
from mylib._core.moments import Decay, abs_square, ema, root
from mylib._core.types import (
    EmptyState,
    GradientTransformationExtraArgs,
    MaskOrFn,
    Scalar,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import average, leafwise, zeros
from mylib._engine.matrices import matrixwise
from mylib._engine.views import View
from mylib.linalg import orthogonalize
from mylib.optimizers.adam import scale_by_adam
from mylib.optimizers.matrix._stacks import ADAM_RMS, unit_rms
from mylib.optimizers.matrix.routed import descend, routed
from mylib.transforms import chain


class MomentumState(NamedTuple):
    """The average gradient."""

    mu: Updates


def _momentum(
    grad: jax.Array, state: MomentumState, param: None, *, b1: Decay, nesterov: bool
) -> tuple[jax.Array, dict]:
    mu = ema(state.mu, grad, b1)
    mean = ema(mu * b1.next_debias, grad * b1.debias, b1) if nesterov else mu * b1.debias
    return mean, dict(mu=mu)


def momentum(
    b1: Scalar,
    nesterov: bool,
    mu_dtype: DTypeLike | None = None,
    state_type: Any = MomentumState,
    **slots: Any,
) -> GradientTransformationExtraArgs:
    """The average gradient, debiased if the state has a `count`."""
    checks.below_one(b1=b1)
    checks.float_dtype(mu_dtype=mu_dtype)
    slots["mu"] = zeros(mu_dtype)
    return leafwise(_momentum, state_type, slots, b1=average(b1), nesterov=bool(nesterov))


def _muon(grad: jax.Array, state: EmptyState, *, steps: int) -> tuple[jax.Array, dict]:
    return orthogonalize(grad, steps) * (ADAM_RMS * max(grad.shape[1:]) ** 0.5), {}


def orthogonalized_momentum(
    b1: Scalar, nesterov: bool, steps: int, mu_dtype: DTypeLike | None
) -> Callable[[tuple[View, ...]], GradientTransformationExtraArgs]:
    """Muon's direction, for the matrices that it is given."""
    checks.positive_integer(steps=steps)
    mean = momentum(b1, nesterov, mu_dtype)
    return lambda views: chain(mean, matrixwise(_muon, views, options=dict(steps=int(steps))))


def scale_by_muon(
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    eps: Scalar = 1e-8,
    *,
    nesterov: bool = True,
    steps: int = 4,
    mu_dtype: DTypeLike | None = None,
    routing: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """Orthogonalises the momentum of each m x n matrix. Other parameters get Adam's direction.

    The update is `0.2 * sqrt(max(m, n)) * orthogonalize(momentum)`, about as large as Adam's.
    Jordan et al., 2024; Liu et al., 2025, arXiv:2502.16982.

    Args:
      b1: The decay of the momentum, which for the other parameters is Adam's.
      b2: The decay of Adam's second moment.
      eps: Adam's.
      nesterov: Look one step ahead with the momentum.
      steps: For `linalg.orthogonalize`.
      mu_dtype: The dtype to store the momentum in. By default it is float32 or better.
      routing: Overrides which parameters are matrices. A tree like a mask, or a function that
        returns one, of True, False, "auto" or `MatrixAxes`.
    """
    for_matrices = orthogonalized_momentum(b1, nesterov, steps, mu_dtype)
    return routed(for_matrices, scale_by_adam(b1, b2, eps, mu_dtype=mu_dtype), routing)


def muon(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    eps: Scalar = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskOrFn | None = None,
    **options: Any,
) -> GradientTransformationExtraArgs:
    """`adamw`, with the direction of `scale_by_muon`, which takes the options.

    >>> tx = mylib.muon(0.1, weight_decay=0.0)
    >>> grads = {"kernel": jnp.diag(jnp.array([1.0, 30.0])), "bias": jnp.array([1.0, -30.0])}
    >>> updates, _ = tx.update(grads, tx.init(grads), grads)
    >>> updates["kernel"].diagonal().round(2), (10 * updates["bias"]).round()
    (Array([-0.03, -0.03], dtype=float32), Array([-1.,  1.], dtype=float32))
    """
    return descend(scale_by_muon(b1, b2, eps, **options), learning_rate, weight_decay, mask)


class ScaleByNorMuonState(NamedTuple):
    """For each stack of matrices, the mean square of each neuron's orthogonalised momentum."""

    factors: dict[str, jax.Array]


def _neuron_squares(shape: tuple[int, int, int], dtype: np.dtype) -> jax.Array:
    return jnp.zeros((shape[0], 1, shape[2]), dtypes.real(dtype))


def _normuon(
    grad: jax.Array, state: Any, *, b2: Decay, eps: jax.Array, steps: int
) -> tuple[jax.Array, dict]:
    direction = orthogonalize(grad, steps)
    nu = ema(state.factors, jnp.mean(abs_square(direction), axis=1, keepdims=True), b2)
    return ADAM_RMS * unit_rms(direction / (root(nu) + eps)), dict(factors=nu)


def scale_by_normuon(
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    nesterov: bool = True,
    steps: int = 4,
    routing: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """As `scale_by_muon`, and then evens out the neurons.

    Each output's weights are divided by `eps` plus the root of their mean square, averaged with
    decay `b2`. The matrix is then given a root mean square of 0.2. Li et al., 2025,
    arXiv:2510.05491.
    """
    checks.below_one(b2=b2)
    checks.non_negative(eps=eps)
    checks.positive_integer(steps=steps)
    mean = momentum(b1, nesterov)
    hyper: dict[str, Any] = dict(
        factors=_neuron_squares, options=dict(steps=int(steps)), b2=average(b2), eps=eps
    )
    return routed(
        lambda views: chain(mean, matrixwise(_normuon, views, ScaleByNorMuonState, **hyper)),
        scale_by_adam(b1, b2, eps),
        routing,
    )


def normuon(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskOrFn | None = None,
    **options: Any,
) -> GradientTransformationExtraArgs:
    """`adamw`, with the direction of `scale_by_normuon`, which takes the options."""
    return descend(scale_by_normuon(b1, b2, eps, **options), learning_rate, weight_decay, mask)
