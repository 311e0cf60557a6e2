"""Optimizers that size each leaf's step by that leaf's norm."""

import jax
import jax.numpy as jnp

from mylib._core import checks
from mylib._core.norms import Scaled
from mylib._core.types import (
    EmptyState,
    GradientTransformationExtraArgs,
    MaskOrFn,
    Scalar,
    ScalarOrSchedule,
)
from mylib._engine import leafwise
from mylib._engine.hyperparameters import mapped
from mylib.optimizers.adam import scale_by_adam
from mylib.transforms import add_decayed_weights, chain, masked, scale_by_learning_rate, trace


def _scale_by_trust_ratio(
    grad: jax.Array,
    state: EmptyState,
    param: jax.Array,
    grad_norm: Scaled,
    param_norm: Scaled,
    *,
    min_norm: jax.Array,
    trust_coefficient: jax.Array,
    eps: jax.Array,
) -> tuple[jax.Array, dict]:
    below = jnp.maximum(grad_norm.scaled, min_norm * grad_norm.scale)
    above = jnp.maximum(param_norm.value, min_norm)
    # The ratio comes in three parts, as it can overflow where the update does not.
    parts = grad_norm.scale, below + eps * grad_norm.scale, trust_coefficient * above
    scale, divisor, size = (jnp.where((below == 0) | (above == 0), 1, part) for part in parts)
    return grad * scale / divisor * size, {}


def scale_by_trust_ratio(
    min_norm: Scalar = 0.0, trust_coefficient: Scalar = 1.0, eps: Scalar = 0.0
) -> GradientTransformationExtraArgs:
    """Scales each leaf's update by `trust_coefficient * |param| / (|update| + eps)`.

    Both norms are taken to be at least `min_norm`. Where either is zero, the update is unchanged.
    You et al., 2017, arXiv:1708.03888.
    """
    checks.non_negative(min_norm=min_norm, eps=eps)
    checks.finite(trust_coefficient=trust_coefficient)
    return leafwise(
        _scale_by_trust_ratio,
        norms=("grad", "param"),
        min_norm=min_norm,
        trust_coefficient=trust_coefficient,
        eps=eps,
    )


def lars(
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: MaskOrFn = True,
    trust_coefficient: Scalar = 0.001,
    eps: Scalar = 0.0,
    trust_ratio_mask: MaskOrFn = True,
    momentum: Scalar = 0.9,
    nesterov: bool = False,
) -> GradientTransformationExtraArgs:
    """LARS: an L2 penalty, `scale_by_trust_ratio`, the learning rate, then momentum.

    You et al., 2017, arXiv:1708.03888. The masks are true for the parameters that get the penalty
    and the trust ratio. Biases and the scales of normalisation layers usually get neither.
    """
    checks.finite(momentum=momentum)
    ratio = scale_by_trust_ratio(trust_coefficient=trust_coefficient, eps=eps)
    return chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        masked(ratio, True if trust_ratio_mask is None else trust_ratio_mask),
        scale_by_learning_rate(learning_rate),
        trace(momentum, nesterov),
    )


def lamb(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-6,
    eps_root: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """LAMB: AdamW's direction, given the norm of its leaf, then the learning rate.

    You et al., 2019, arXiv:1904.00962. `mask` is true for the parameters to decay.
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    )


def fromage(
    learning_rate: ScalarOrSchedule, min_norm: Scalar = 1e-6
) -> GradientTransformationExtraArgs:
    """Fromage: each leaf `p` moves to `(p - lr * g * |p| / |g|) / sqrt(1 + lr**2)`.

    Bernstein et al., 2020, arXiv:2002.03432. Both norms are taken to be at least `min_norm`.
    """
    checks.finite_or_schedule(learning_rate=learning_rate)
    step, decay = mapped(_step, learning_rate), mapped(_decay, learning_rate)
    return chain(
        scale_by_trust_ratio(min_norm), scale_by_learning_rate(step), add_decayed_weights(decay)
    )


def _step(rate: Scalar) -> Scalar:
    return rate / (1 + rate**2) ** 0.5


def _decay(rate: Scalar) -> Scalar:
    """`1 / sqrt(1 + rate**2) - 1`, in a form that does not cancel to 0 for a small rate."""
    return -_step(rate) * rate / (1 + (1 + rate**2) ** 0.5)
