"""Scaling and shifting updates by statistics of themselves or of the parameters."""

import math

import jax
import jax.numpy as jnp

from mylib._core import checks, norms
from mylib._core.types import EmptyState, GradientTransformationExtraArgs, Scalar
from mylib._engine import each, leafwise, treewise
from mylib.transforms.clipping import rescale


def _scale_by_param_block(
    grad: jax.Array, state: EmptyState, param: jax.Array, *, min_scale: jax.Array, mean: bool
) -> tuple[jax.Array, dict]:
    scaled, scale = norms.scaled_norm([param])
    if mean:
        scaled /= math.sqrt(max(param.size, 1))
    return grad * jnp.maximum(scaled / scale, min_scale), {}


def scale_by_param_block_norm(min_scale: Scalar = 1e-3) -> GradientTransformationExtraArgs:
    """Multiplies each leaf's update by the parameter's norm, or by `min_scale` if that is more."""
    checks.non_negative(min_scale=min_scale)
    return leafwise(_scale_by_param_block, needs_params=True, min_scale=min_scale, mean=False)


def scale_by_param_block_rms(min_scale: Scalar = 1e-3) -> GradientTransformationExtraArgs:
    """As `scale_by_param_block_norm`, with the root mean square of the parameter's entries.

    This is Adafactor's relative step size. Shazeer and Stern, 2018, arXiv:1804.04235.
    """
    checks.non_negative(min_scale=min_scale)
    return leafwise(_scale_by_param_block, needs_params=True, min_scale=min_scale, mean=True)


def _normalize_by_update_norm(
    grads: list[jax.Array],
    state: EmptyState,
    params: list[None],
    *,
    factor: jax.Array,
    eps: jax.Array,
) -> tuple[list[jax.Array], dict]:
    scaled, scale = norms.scaled_norm(grads)
    divisor = scaled + eps * scale
    return each(
        rescale, grads, first=scale, second=factor / jnp.where(divisor == 0, 1, divisor)
    ), {}


def normalize_by_update_norm(
    scale_factor: Scalar = 1.0, eps: Scalar = 1e-6
) -> GradientTransformationExtraArgs:
    """Scales the whole tree by `scale_factor / (norm + eps)`, with the norm of all its entries."""
    checks.finite(scale_factor=scale_factor)
    checks.non_negative(eps=eps)
    return treewise(_normalize_by_update_norm, factor=scale_factor, eps=eps)


def _centralize(grad: jax.Array, state: EmptyState, param: None) -> tuple[jax.Array, dict]:
    if grad.ndim < 2 or grad.size == 0:
        return grad, {}
    axes = tuple(range(1, grad.ndim))

    def mean_of_shares() -> jax.Array:
        return jnp.sum(grad * (grad.shape[0] / grad.size), axes, keepdims=True)

    def plain_unless_it_overflows() -> jax.Array:
        mean = jnp.mean(grad, axes, keepdims=True)
        return jax.lax.cond(jnp.isfinite(mean).all(), lambda: mean, mean_of_shares)

    return grad - jax.lax.platform_dependent(
        cpu=plain_unless_it_overflows, default=mean_of_shares
    ), {}


def centralize() -> GradientTransformationExtraArgs:
    """Subtracts from each slice along the first axis its mean. Vectors and scalars are unchanged.

    Yong et al., 2020, arXiv:2004.01461.
    """
    return leafwise(_centralize)
