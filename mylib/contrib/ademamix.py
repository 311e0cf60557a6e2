"""AdEMAMix. Pagliardini et al., 2024, arXiv:2409.03137.

The simplified form is from Morwani et al., 2025, arXiv:2502.02431.
"""

from typing import NamedTuple

import jax
from jax.typing import DTypeLike

from mylib._core import checks
from mylib._core.moments import Decay, debiased_root, decay_at, ema, ema_of_square
from mylib._core.types import (
    GradientTransformationExtraArgs,
    MaskOrFn,
    Scalar,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import average, counter, leafwise, squares, unless_zero, zeros
from mylib._engine.hyperparameters import mapped
from mylib.transforms import add_decayed_weights, chain, scale_by_learning_rate


class ScaleByAdemamixState(NamedTuple):
    """The number of steps taken (twice), the fast and slow averages, and the average square."""

    count: jax.Array  # type: ignore[assignment]
    count_m2: jax.Array
    m1: Updates
    m2: Updates
    nu: Updates


class ScaleBySimplifiedAdEMAMixState(NamedTuple):
    """The number of steps taken, the momentum and the average squared gradient."""

    t: jax.Array
    m: Updates
    n: Updates


def _scale_by_ademamix(
    grad: jax.Array,
    state: ScaleByAdemamixState,
    param: None,
    *,
    b1: Decay,
    b2: Decay,
    slow_weight: jax.Array,
    alpha: jax.Array,
    eps: jax.Array,
    eps_root: jax.Array | None,
) -> tuple[jax.Array, dict]:
    m1 = ema(state.m1, grad, b1)
    m2 = ema(state.m2, grad, decay_at(slow_weight, None))
    nu = ema_of_square(state.nu, grad, b2)
    update = (m1 * b1.debias + alpha * m2) / (debiased_root(nu, b2, eps_root) + eps)
    return update, dict(m1=m1, m2=m2, nu=nu)


def _complement(decay: Scalar) -> Scalar:
    return 1 - decay


def scale_by_ademamix(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    b3: ScalarOrSchedule = 0.9999,
    alpha: ScalarOrSchedule = 6.0,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
) -> GradientTransformationExtraArgs:
    """`scale_by_adam`, with a second and much slower average of the gradient added on top.

    With Adam's bias-corrected `m1` and `nu`::

        m2 = b3 * m2 + (1 - b3) * g
        update = (m1 + alpha * m2) / (sqrt(nu + eps_root) + eps)

    `b3` and `alpha` may be schedules; the paper warms both up. `mu_dtype` is for `m1` and `m2`.
    """
    checks.below_one(b1=b1, b2=b2)
    if not callable(b3):
        checks.fraction(b3=b3)
    checks.finite_or_schedule(alpha=alpha)
    checks.non_negative(eps=eps, eps_root=eps_root)
    checks.float_dtype(mu_dtype=mu_dtype)
    return leafwise(
        _scale_by_ademamix,
        ScaleByAdemamixState,
        dict(count_m2=counter(), m1=zeros(mu_dtype), m2=zeros(mu_dtype), nu=squares()),
        b1=average(b1),
        b2=average(b2),
        slow_weight=mapped(_complement, b3),
        alpha=alpha,
        eps=eps,
        eps_root=unless_zero(eps_root),
    )


def ademamix(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    b3: ScalarOrSchedule = 0.9999,
    alpha: ScalarOrSchedule = 5.0,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """AdEMAMix: `scale_by_ademamix`, weight decay where `mask` is true, then the learning rate."""
    return chain(
        scale_by_ademamix(b1, b2, b3, alpha, eps, eps_root, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


def _scale_by_simplified_ademamix(
    grad: jax.Array,
    state: ScaleBySimplifiedAdEMAMixState,
    param: None,
    *,
    b1: jax.Array,
    b2: Decay,
    alpha: jax.Array,
    eps: jax.Array,
    eps_root: jax.Array | None,
) -> tuple[jax.Array, dict]:
    m = b1 * state.m + grad
    n = ema_of_square(state.n, grad, b2)
    return (m + alpha * grad) / (debiased_root(n, b2, eps_root) + eps), dict(m=m, n=n)


def scale_by_simplified_ademamix(
    b1: Scalar = 0.99,
    b2: Scalar = 0.95,
    alpha: ScalarOrSchedule = 0.0,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
) -> GradientTransformationExtraArgs:
    """AdEMAMix with the current gradient in place of the fast average, which saves its memory.

    With `n` the bias-corrected average of `|g|**2`::

        m = b1 * m + g
        update = (m + alpha * g) / (sqrt(n + eps_root) + eps)

    `m` is a sum, so updates are up to `1 / (1 - b1)` times Adam's.
    """
    checks.fraction(b1=b1)
    checks.below_one(b2=b2)
    checks.finite_or_schedule(alpha=alpha)
    checks.non_negative(eps=eps, eps_root=eps_root)
    return leafwise(
        _scale_by_simplified_ademamix,
        ScaleBySimplifiedAdEMAMixState,
        dict(t=counter(), m=zeros(), n=squares()),
        b1=b1,
        b2=average(b2),
        alpha=alpha,
        eps=eps,
        eps_root=unless_zero(eps_root),
    )


def simplified_ademamix(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.99,
    b2: Scalar = 0.95,
    alpha: ScalarOrSchedule = 0.0,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """`scale_by_simplified_ademamix`, weight decay where `mask` is true, then the learning rate."""
    return chain(
        scale_by_simplified_ademamix(b1, b2, alpha, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )
