"""Bounding the size of updates."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from mylib._core import checks, collectives
from mylib._core.norms import Scaled
from mylib._core.types import EmptyState, GradientTransformationExtraArgs, Scalar
from mylib._engine import each, leafwise, treewise


def _clip(
    grad: jax.Array, state: EmptyState, param: None, *, max_delta: jax.Array
) -> tuple[jax.Array, dict]:
    if jnp.iscomplexobj(grad):
        modulus = jnp.abs(grad)
        return grad * _ratio_unless(modulus <= max_delta, max_delta, modulus), {}
    return jnp.clip(grad, -max_delta, max_delta), {}


def clip(max_delta: Scalar) -> GradientTransformationExtraArgs:
    """Limits each entry to `[-max_delta, max_delta]`, or a complex entry to that modulus."""
    checks.non_negative(max_delta=max_delta)
    return leafwise(_clip, max_delta=max_delta)


def _global_norm(grads: list[jax.Array], *_: Any, axes: tuple, **hyper: Any) -> Scaled:
    return collectives.scaled_norm(grads, axes)


def _clip_by_global_norm(
    grads: list[jax.Array],
    state: EmptyState,
    params: list[None],
    norm: Scaled,
    *,
    max_norm: jax.Array,
    axes: tuple,
) -> tuple[list[jax.Array], dict]:
    first, second = shrinking_factors(*norm, max_norm)
    return each(rescale, grads, first=first, second=second), {}


def clip_by_global_norm(
    max_norm: Scalar, *, axis_name: collectives.AxisName = None
) -> GradientTransformationExtraArgs:
    """Scales the whole tree by `min(1, max_norm / norm)`, with the norm over all its entries.

    Pascanu et al., 2012, arXiv:1211.5063. Inside `shard_map`, `axis_name` gives the axis or axes
    that the leaves are split along.

    >>> tx = mylib.clip_by_global_norm(5.0)
    >>> grads = jnp.array([6e30, 8e30])
    >>> tx.update(grads, tx.init(grads))[0].round(5)
    Array([3., 4.], dtype=float32)
    """
    checks.non_negative(max_norm=max_norm)
    axes = collectives.axis_names(axis_name)
    return treewise(_clip_by_global_norm, measure=_global_norm, max_norm=max_norm, axes=axes)


def _clip_by_block_rms(
    grad: jax.Array, state: EmptyState, param: None, norm: Scaled, *, threshold: jax.Array
) -> tuple[jax.Array, dict]:
    first, second = shrinking_factors(*norm, threshold * math.sqrt(grad.size))
    return rescale(grad, first=first, second=second), {}


def clip_by_block_rms(threshold: Scalar) -> GradientTransformationExtraArgs:
    """Scales each leaf by `min(1, threshold / rms)`, with the root mean square of its entries.

    This is Adafactor's update clipping. Shazeer and Stern, 2018, arXiv:1804.04235.
    """
    checks.non_negative(threshold=threshold)
    return leafwise(_clip_by_block_rms, norms=("grad",), threshold=threshold)


def shrinking_factors(
    scaled: jax.Array, scale: jax.Array, limit: Scalar
) -> tuple[jax.Array, jax.Array]:
    """`min(1, limit / size)` for the size `scaled / scale`, as two factors, lest it underflow."""
    fits = scaled <= limit * scale
    return jnp.where(fits, 1, scale), _ratio_unless(fits, limit, scaled)


def rescale(x: jax.Array, *, first: jax.Array, second: jax.Array) -> jax.Array:
    """Multiplying by scalars, where a division would not, lets XLA fuse this into the next rule."""
    return x * first * second


def _ratio_unless(fits: jax.Array, limit: Scalar, size: jax.Array) -> jax.Array:
    """`limit / size`, or 1 where it fits. The derivative is finite where the size is 0."""
    return jnp.where(fits, 1, limit) / jnp.where(fits, 1, size)
