"""NovoGrad. Ginsburg et al., 2019, arXiv:1905.11286."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from mylib._core import checks
from mylib._core.compiler import computed_once
from mylib._core.moments import Decay, decay_at, ema_of_square, root, saturation
from mylib._core.norms import Scaled
from mylib._core.types import GradientTransformationExtraArgs, Scalar, ScalarOrSchedule, Updates
from mylib._engine import average, derived, leafwise, unless_zero, zeros
from mylib.transforms import chain, scale_by_learning_rate


class ScaleByNovogradState(NamedTuple):
    """The number of steps taken, the momentum, and each leaf's average squared gradient norm."""

    count: jax.Array  # type: ignore[assignment]
    mu: Updates
    nu: Updates


def _scale_by_novograd(
    grad: jax.Array,
    state: ScaleByNovogradState,
    param: jax.Array | None,
    norm: Scaled,
    *,
    b1: jax.Array,
    b2: Decay,
    eps: jax.Array,
    eps_root: jax.Array | None,
    weight_decay: jax.Array | None,
) -> tuple[jax.Array, dict]:
    decay = decay_at(jnp.where(state.count == 1, 1, b2.weight), None)
    shrink = saturation(norm.value)
    nu = ema_of_square(state.nu, norm.value * shrink, decay)
    mu = b1 * state.mu + grad * computed_once(shrink / (root(nu, eps_root) + eps))
    if weight_decay is not None and param is not None:
        mu += weight_decay * param
    return mu, dict(mu=mu, nu=nu)


def scale_by_novograd(
    b1: Scalar = 0.9,
    b2: Scalar = 0.25,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mu_dtype: DTypeLike | None = None,
) -> GradientTransformationExtraArgs:
    """Emits the momentum of gradients that are normalised leaf by leaf::

        nu = b2 * nu + (1 - b2) * norm(g)**2
        mu = b1 * mu + g / (sqrt(nu + eps_root) + eps) + weight_decay * params

    `nu` is one number a leaf, and starts as the first gradient's squared norm.
    """
    checks.fraction(b1=b1, b2=b2)
    checks.non_negative(eps=eps, eps_root=eps_root)
    checks.finite_or_schedule(weight_decay=weight_decay)
    checks.float_dtype(mu_dtype=mu_dtype)
    decay = weight_decay if callable(weight_decay) else unless_zero(weight_decay)
    return leafwise(
        _scale_by_novograd,
        ScaleByNovogradState,
        dict(mu=zeros(mu_dtype), nu=derived(lambda p: jnp.zeros_like(p.real.sum()))),
        needs_params=decay is not None,
        norms=("grad",),
        b1=b1,
        b2=average(b2),
        eps=eps,
        eps_root=unless_zero(eps_root),
        weight_decay=decay,
    )


def novograd(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.25,
    eps: Scalar = 1e-6,
    eps_root: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
) -> GradientTransformationExtraArgs:
    """NovoGrad: `scale_by_novograd`, then the learning rate."""
    return chain(
        scale_by_novograd(b1, b2, eps, eps_root, weight_decay),
        scale_by_learning_rate(learning_rate),
    )
