"""AdaMax, which is Adam in the maximum norm. Kingma and Ba, 2014, arXiv:1412.6980, section 7.1."""

import jax
import jax.numpy as jnp

from mylib._core import checks
from mylib._core.moments import Decay, ema
from mylib._core.types import GradientTransformationExtraArgs, MaskOrFn, Scalar, ScalarOrSchedule
from mylib._engine import average, filled, leafwise, zeros
from mylib.optimizers.adam import ScaleByAdamState
from mylib.transforms import add_decayed_weights, chain, scale_by_learning_rate


def _scale_by_adamax(
    grad: jax.Array,
    state: ScaleByAdamState,
    param: None,
    *,
    b1: Decay,
    b2: jax.Array,
    eps: jax.Array,
) -> tuple[jax.Array, dict]:
    mu = ema(state.mu, grad, b1)
    nu = jnp.maximum(b2 * state.nu, jnp.abs(grad) + eps)
    return mu * b1.debias / jnp.where(nu == 0, 1, nu), dict(mu=mu, nu=nu)


def scale_by_adamax(
    b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> GradientTransformationExtraArgs:
    """Divides Adam's debiased average gradient by the peak `nu = max(b2 * nu, |g| + eps)`."""
    checks.below_one(b1=b1)
    checks.fraction(b2=b2)
    checks.non_negative(eps=eps)
    slots = dict(mu=zeros(), nu=filled(0.0, real=True))
    return leafwise(_scale_by_adamax, ScaleByAdamState, slots, b1=average(b1), b2=b2, eps=eps)


def adamax(
    learning_rate: ScalarOrSchedule, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> GradientTransformationExtraArgs:
    """AdaMax: `scale_by_adamax`, then the learning rate."""
    return chain(scale_by_adamax(b1, b2, eps), scale_by_learning_rate(learning_rate))


def adamaxw(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """AdaMax with the decoupled weight decay of `adamw`."""
    return chain(
        scale_by_adamax(b1, b2, eps),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
