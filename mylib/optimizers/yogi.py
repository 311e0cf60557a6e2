"""Yogi. Zaheer et al., 2018, "Adaptive methods for nonconvex optimization"."""

import jax
import jax.numpy as jnp

from mylib._core import checks
from mylib._core.moments import Decay, abs_square, debiased_root, ema
from mylib._core.types import GradientTransformationExtraArgs, Scalar, ScalarOrSchedule
from mylib._engine import average, leafwise, squares, unless_zero, zeros
from mylib.optimizers.adam import ScaleByAdamState
from mylib.transforms import chain, scale_by_learning_rate


def _scale_by_yogi(
    grad: jax.Array,
    state: ScaleByAdamState,
    param: None,
    *,
    b1: Decay,
    b2: Decay,
    eps: jax.Array,
    eps_root: jax.Array | None,
) -> tuple[jax.Array, dict]:
    mu = ema(state.mu, grad, b1)
    square = abs_square(grad)
    nu = state.nu - b2.weight * jnp.sign(state.nu - square) * square
    return mu * b1.debias / (debiased_root(nu, b2, eps_root) + eps), dict(mu=mu, nu=nu)


def scale_by_yogi(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-3,
    eps_root: Scalar = 0.0,
    initial_accumulator_value: Scalar = 1e-6,
) -> GradientTransformationExtraArgs:
    """As `scale_by_adam`, but small gradients wear the second moment down only slowly::

        nu = nu - (1 - b2) * sign(nu - |g|**2) * |g|**2

    `nu` starts as `initial_accumulator_value`.
    """
    checks.below_one(b1=b1, b2=b2)
    checks.non_negative(
        eps=eps, eps_root=eps_root, initial_accumulator_value=initial_accumulator_value
    )
    return leafwise(
        _scale_by_yogi,
        ScaleByAdamState,
        dict(mu=zeros(), nu=squares(initial_accumulator_value)),
        b1=average(b1),
        b2=average(b2),
        eps=eps,
        eps_root=unless_zero(eps_root),
    )


def yogi(
    learning_rate: ScalarOrSchedule, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-3
) -> GradientTransformationExtraArgs:
    """Yogi: `scale_by_yogi`, then the learning rate."""
    return chain(scale_by_yogi(b1, b2, eps), scale_by_learning_rate(learning_rate))
