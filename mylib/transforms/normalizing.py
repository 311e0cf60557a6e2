"""Scaling and shifting updates by statistics of themselves or of the parameters."""

from typing import Any

import jax
import jax.numpy as jnp

from mylib._core import checks, dtypes
from mylib._core.compiler import widened_apart
from mylib._core.norms import Scaled, scaled_norm
from mylib._core.rescue import with_rescue
from mylib._core.types import EmptyState, GradientTransformationExtraArgs, Scalar
from mylib._engine import each, leafwise, treewise
from mylib.transforms.clipping import rescale


def _scale_by_param_block(
    grad: jax.Array,
    state: EmptyState,
    param: jax.Array,
    norm: Scaled,
    *,
    min_scale: jax.Array,
    mean: bool,
) -> tuple[jax.Array, dict]:
    size = norm.scaled * (max(param.size, 1) ** -0.5 if mean else 1) / norm.scale
    return grad * jnp.maximum(size, min_scale), {}


def scale_by_param_block_norm(min_scale: Scalar = 1e-3) -> GradientTransformationExtraArgs:
    """Multiplies each leaf's update by the parameter's norm, or by `min_scale` if that is more."""
    checks.non_negative(min_scale=min_scale)
    return leafwise(_scale_by_param_block, norms=("param",), min_scale=min_scale, mean=False)


def scale_by_param_block_rms(min_scale: Scalar = 1e-3) -> GradientTransformationExtraArgs:
    """As `scale_by_param_block_norm`, with the root mean square of the parameter's entries.

    This is Adafactor's relative step size. Shazeer and Stern, 2018, arXiv:1804.04235.
    """
    checks.non_negative(min_scale=min_scale)
    return leafwise(_scale_by_param_block, norms=("param",), min_scale=min_scale, mean=True)


def _update_norm(grads: list[jax.Array], *_: Any, **hyper: Any) -> Scaled:
    return scaled_norm(grads)


def _normalize_by_update_norm(
    grads: list[jax.Array],
    state: EmptyState,
    params: list[None],
    norm: Scaled,
    *,
    factor: jax.Array,
    eps: jax.Array,
) -> tuple[list[jax.Array], dict]:
    scaled, scale = norm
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
    return treewise(_normalize_by_update_norm, measure=_update_norm, factor=scale_factor, eps=eps)


def _slice_means(grad: jax.Array, *_: Any) -> jax.Array | None:
    if grad.ndim < 2 or grad.size == 0:
        return None
    axes = tuple(range(1, grad.ndim))

    def sum_of_shares() -> jax.Array:
        return jnp.sum(dtypes.widen(grad) * (grad.shape[0] / grad.size), axes, keepdims=True)

    mean = jnp.mean(widened_apart(grad), axes, keepdims=True)
    return with_rescue(jnp.isfinite(mean).all(), mean, sum_of_shares, grad.size)


def _centralize(
    grad: jax.Array, state: EmptyState, param: None, mean: jax.Array | None
) -> tuple[jax.Array, dict]:
    return grad if mean is None else grad - mean, {}


def centralize() -> GradientTransformationExtraArgs:
    """Subtracts from each slice along the first axis its mean. Vectors and scalars are unchanged.

    Yong et al., 2020, arXiv:2004.01461.
    """
    return leafwise(_centralize, measure=_slice_means)
