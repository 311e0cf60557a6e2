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
from mylib._engine.matrices import stackwise
from mylib._engine.views import View
from mylib.linalg._matrices import SharedProduct
from mylib.linalg.polar import polar_express
from mylib.optimizers.adam import debiased_mean, scale_by_adam
from mylib.optimizers.matrix._stacks import ADAM_RMS, fixed, unit_rms
from mylib.optimizers.matrix.routed import descend, routed
from mylib.routing.choices import Routing
from mylib.transforms import chain

_STEPS = 4
_LEAST_EPS = 1e-30


class MomentumState(NamedTuple):
    """The average gradient."""

    mu: Updates


def _momentum(
    grad: jax.Array, state: MomentumState, param: None, *, b1: Decay, eps: jax.Array, nesterov: bool
) -> tuple[jax.Array, dict]:
    # The rules that follow ignore its scale, so they would take whole steps on a fading momentum
    # for ever. Without a floor under `eps`, the decay itself would underflow and stop.
    is_spent = (grad == 0) & (jnp.abs(state.mu) < eps + _LEAST_EPS)
    mu = ema(state.mu - jax.lax.stop_gradient(jnp.where(is_spent, state.mu, 0)), grad, b1)
    return debiased_mean(mu, grad, b1, nesterov), dict(mu=mu)


def momentum(
    b1: Scalar,
    nesterov: bool,
    eps: Scalar,
    mu_dtype: DTypeLike | None = None,
    state_type: Any = MomentumState,
    **slots: Any,
) -> GradientTransformationExtraArgs:
    """The average gradient, debiased if the state has a `count`."""
    checks.below_one(b1=b1)
    checks.float_dtype(mu_dtype=mu_dtype)
    slots["mu"] = zeros(mu_dtype)
    return leafwise(_momentum, state_type, slots, b1=average(b1), eps=eps, nesterov=bool(nesterov))


def _muon(
    grad: jax.Array, state: EmptyState, *, matmul: SharedProduct, steps: int
) -> tuple[jax.Array, dict]:
    return polar_express(grad, steps, matmul) * (ADAM_RMS * max(grad.shape[1:]) ** 0.5), {}


def orthogonalized_momentum(
    b1: Scalar, nesterov: bool, eps: Scalar, steps: int | None, mu_dtype: DTypeLike | None
) -> Callable[[tuple[View, ...]], GradientTransformationExtraArgs]:
    """Muon's direction, for the matrices that it is given."""
    options = dict(steps=fixed("steps", steps, _STEPS))
    mean = momentum(b1, nesterov, eps, mu_dtype)
    return lambda views: chain(mean, stackwise(_muon, views, options=options))


def scale_by_muon(
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    eps: Scalar = 1e-8,
    *,
    nesterov: bool = True,
    steps: int | None = None,
    mu_dtype: DTypeLike | None = None,
    routing: Routing | None = None,
) -> GradientTransformationExtraArgs:
    """Orthogonalises the momentum of each m x n matrix. Other parameters get Adam's direction.

    The direction is about as large as Adam's (Liu et al., 2025, arXiv:2502.16982)::

        mu = b1 * mu + (1 - b1) * g
        direction = 0.2 * sqrt(max(m, n)) * orthogonalize(b1 * mu + (1 - b1) * g)

    Args:
      b1: The decay of the momentum, which for the other parameters is Adam's first moment.
      b2: The decay of the second moment of the Adam step that biases and embeddings take.
      eps: Added to the denominator of that Adam step. A matrix's momentum is dropped where it is
        below `eps` and the gradient is zero, so that an unused matrix comes to rest.
      nesterov: Look one step ahead with the matrices' momentum.
      steps: The number of polynomials in `linalg.orthogonalize`, by default 4.
      mu_dtype: The dtype to store the momentum in. By default it is float32 or better.
      routing: Overrides which parameters are matrices, and their axes: the result of `find_roles`,
        a dict from path patterns to roles or `MatrixAxes`, or a tree of those.

    Returns:
      A transformation that gives the direction of ascent, without a learning rate.

    >>> grads = {"kernel": jnp.diag(jnp.array([1.0, 30.0]))}
    >>> tx = mylib.scale_by_muon()
    >>> tx.update(grads, tx.init(grads))[0]["kernel"].diagonal().round(1)
    Array([0.3, 0.3], dtype=float32)
    """
    for_matrices = orthogonalized_momentum(b1, nesterov, eps, steps, mu_dtype)
    return routed(for_matrices, scale_by_adam(b1, b2, eps, mu_dtype=mu_dtype), routing)


def muon(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    eps: Scalar = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskOrFn | None = None,
    nesterov: bool = True,
    steps: int | None = None,
    mu_dtype: DTypeLike | None = None,
    routing: Routing | None = None,
) -> GradientTransformationExtraArgs:
    """Muon: each hidden matrix steps along its momentum, with all singular values made equal.

    It needs half of AdamW's state for those matrices, and usually fewer steps. Choose it to give
    every parameter one learning rate and one decay; otherwise `tuned_muon` gets further. The
    direction is `0.2 * sqrt(max(m, n)) * orthogonalize(momentum)` for an m x n matrix, and Adam's
    for the rest. Jordan et al., 2024; Liu et al., 2025, arXiv:2502.16982.

    Args:
      learning_rate: A number or a schedule. Start from AdamW's, then try two and four times that.
      b1: The decay of the momentum, which for the other parameters is Adam's first moment.
      b2: The decay of the second moment of the Adam step that biases and embeddings take.
      eps: Added to the denominator of that Adam step. A matrix's momentum is dropped where it is
        below `eps` and the gradient is zero, so that an unused matrix comes to rest.
      weight_decay: The decoupled decay, a number or a schedule. It is multiplied by the rate.
      mask: True for the parameters to decay, as a tree or a function of them. None decays all.
      nesterov: Look one step ahead with the matrices' momentum.
      steps: The number of polynomials in `linalg.orthogonalize`, by default 4.
      mu_dtype: The dtype to store the momentum in. By default it is float32 or better.
      routing: Overrides which parameters are matrices, and their axes: the result of `find_roles`,
        a dict from path patterns to roles or `MatrixAxes`, or a tree of those.

    Returns:
      A transformation that steps by `-learning_rate * (direction + weight_decay * params)`.

    >>> tx, params = mylib.muon(0.02), {"kernel": jnp.diag(jnp.array([1.0, 3.0]))}
    >>> state = tx.init(params)
    >>> for _ in range(5):  # The gradient of |params|**2 / 2 is params.
    ...     updates, state = tx.update(params, state, params)
    ...     params = mylib.apply_updates(params, updates)
    >>> (100 * params["kernel"].diagonal()).round()
    Array([ 97., 297.], dtype=float32)
    """
    direction = scale_by_muon(
        b1, b2, eps, nesterov=nesterov, steps=steps, mu_dtype=mu_dtype, routing=routing
    )
    return descend(direction, learning_rate, weight_decay, mask)


class ScaleByNorMuonState(NamedTuple):
    """For each stack of matrices, the mean square of each neuron's orthogonalised momentum."""

    factors: dict[str, jax.Array]


def _neuron_squares(shape: tuple[int, int, int], dtype: np.dtype) -> jax.Array:
    return jnp.zeros((shape[0], 1, shape[2]), dtypes.real(dtype))


def _normuon(
    grad: jax.Array, state: Any, *, matmul: SharedProduct, b2: Decay, eps: jax.Array, steps: int
) -> tuple[jax.Array, dict]:
    direction = polar_express(grad, steps, matmul)
    nu = ema(state.factors, jnp.mean(abs_square(direction), axis=1, keepdims=True), b2)
    return ADAM_RMS * unit_rms(direction / (root(nu) + eps)), dict(factors=nu)


def scale_by_normuon(
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    nesterov: bool = True,
    steps: int | None = None,
    routing: Routing | None = None,
) -> GradientTransformationExtraArgs:
    """Muon's direction with the neurons evened out. Other parameters get Adam's direction.

    For a matrix of inputs by outputs (Li et al., 2025, arXiv:2510.05491)::

        o = orthogonalize(momentum)
        nu = b2 * nu + (1 - b2) * mean(o**2, over the inputs)
        direction = o / (sqrt(nu) + eps), scaled to a root mean square of 0.2

    Args:
      b1: The decay of the momentum, which for the other parameters is Adam's first moment.
      b2: The decay of each neuron's mean square, and of Adam's second moment.
      eps: Added to the roots of both. A matrix's momentum is dropped where it is below `eps` and
        the gradient is zero, so that an unused matrix comes to rest.
      nesterov: Look one step ahead with the matrices' momentum.
      steps: The number of polynomials in `linalg.orthogonalize`, by default 4.
      routing: Overrides which parameters are matrices, and their axes: the result of `find_roles`,
        a dict from path patterns to roles or `MatrixAxes`, or a tree of those.

    Returns:
      A transformation that gives the direction of ascent, without a learning rate.

    >>> grads = {"kernel": jnp.diag(jnp.array([1.0, 30.0]))}
    >>> tx = mylib.scale_by_normuon()
    >>> tx.update(grads, tx.init(grads))[0]["kernel"].diagonal().round(1)
    Array([0.3, 0.3], dtype=float32)
    """
    checks.below_one(b2=b2)
    checks.non_negative(eps=eps)
    mean = momentum(b1, nesterov, eps)
    hyper: dict[str, Any] = dict(
        factors=_neuron_squares,
        options=dict(steps=fixed("steps", steps, _STEPS)),
        b2=average(b2),
        eps=eps,
    )
    return routed(
        lambda views: chain(mean, stackwise(_normuon, views, ScaleByNorMuonState, **hyper)),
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
    nesterov: bool = True,
    steps: int | None = None,
    routing: Routing | None = None,
) -> GradientTransformationExtraArgs:
    """NorMuon: Muon, with each output's weights divided by the running size of their steps.

    Choose it over `muon` where layers have many more outputs than inputs, since Muon can then give
    some neurons far longer steps than others. It stores one more number for each neuron.
    `scale_by_normuon` has the formula. Li et al., 2025, arXiv:2510.05491.

    Args:
      learning_rate: A number or a schedule. Start from AdamW's, then try two and four times that.
      b1: The decay of the momentum, which for the other parameters is Adam's first moment.
      b2: The decay of each neuron's mean square, and of Adam's second moment.
      eps: Added to the roots of both. A matrix's momentum is dropped where it is below `eps` and
        the gradient is zero, so that an unused matrix comes to rest.
      weight_decay: The decoupled decay, a number or a schedule. It is multiplied by the rate.
      mask: True for the parameters to decay, as a tree or a function of them. None decays all.
      nesterov: Look one step ahead with the matrices' momentum.
      steps: The number of polynomials in `linalg.orthogonalize`, by default 4.
      routing: Overrides which parameters are matrices, and their axes: the result of `find_roles`,
        a dict from path patterns to roles or `MatrixAxes`, or a tree of those.

    Returns:
      A transformation that steps by `-learning_rate * (direction + weight_decay * params)`.

    >>> tx, params = mylib.normuon(0.02), {"kernel": jnp.diag(jnp.array([1.0, 3.0]))}
    >>> state = tx.init(params)
    >>> for _ in range(5):  # The gradient of |params|**2 / 2 is params.
    ...     updates, state = tx.update(params, state, params)
    ...     params = mylib.apply_updates(params, updates)
    >>> (100 * params["kernel"].diagonal()).round()
    Array([ 97., 297.], dtype=float32)
    """
    direction = scale_by_normuon(b1, b2, eps, nesterov=nesterov, steps=steps, routing=routing)
    return descend(direction, learning_rate, weight_decay, mask)
