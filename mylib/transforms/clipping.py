"""Bounding the size of updates."""

import jax
import jax.numpy as jnp

from mylib._core import checks, norms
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


def _clip_by_global_norm(
    grads: list[jax.Array], state: EmptyState, params: list[None], *, max_norm: jax.Array
) -> tuple[list[jax.Array], dict]:
    scaled, scale = norms.scaled_norm(grads)
    fits = scaled <= max_norm * scale
    first, second = jnp.where(fits, 1, scale), _ratio_unless(fits, max_norm, scaled)
    # Multiplying by scalars, where a division would not, lets XLA fuse this into the next rule.
    # There are two because their product can underflow.
    return each(_rescale, grads, first=first, second=second), {}


def clip_by_global_norm(max_norm: Scalar) -> GradientTransformationExtraArgs:
    """Scales the whole tree by `min(1, max_norm / norm)`, with the norm over all its entries.

    Pascanu et al., 2012, arXiv:1211.5063.

    >>> tx = mylib.clip_by_global_norm(5.0)
    >>> grads = jnp.array([6e30, 8e30])
    >>> tx.update(grads, tx.init(grads))[0].round(5)
    Array([3., 4.], dtype=float32)
    """
    checks.non_negative(max_norm=max_norm)
    return treewise(_clip_by_global_norm, max_norm=max_norm)


def _rescale(x: jax.Array, *, first: jax.Array, second: jax.Array) -> jax.Array:
    return x * first * second


def _ratio_unless(fits: jax.Array, limit: jax.Array, size: jax.Array) -> jax.Array:
    """`limit / size`, or 1 where it fits. The derivative is finite where the size is 0."""
    return jnp.where(fits, 1, limit) / jnp.where(fits, 1, size)
