"""The Euclidean norm of each slice of an array, with no overflow or underflow on the way."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp

from mylib._core.moments import abs_square

Axes: TypeAlias = tuple[int, ...]

# Up to this many entries, a second pass costs less than the branch that would avoid it.
_SMALL = 2**8


def scaled_slice_norms(
    leaves: Sequence[jax.Array], axes: Sequence[Axes]
) -> tuple[jax.Array, jax.Array]:
    """Returns `norm * scale` and `scale`, a power of two that is 1 unless the norm is huge.

    Each leaf, in float32 or better, is reduced over its own `axes`, which must leave them all with
    one shape. The derivative at 0 is 0.
    """

    def squares(parts: Sequence[jax.Array]) -> jax.Array:
        sums = [jnp.sum(abs_square(x), over) for x, over in zip(parts, axes, strict=True)]
        return functools.reduce(jnp.add, sums)

    total = squares(leaves)
    exponent = jnp.finfo(total.dtype).maxexp
    factor, one = 2.0 ** int(0.7 * exponent), jnp.ones_like(total)
    is_tiny = total < 2.0 ** int(-0.55 * exponent)
    scale = jnp.where(jnp.isinf(total), 1 / factor, jnp.where(is_tiny, factor, one))

    def second_pass() -> jax.Array:
        hidden = jax.lax.optimization_barrier(scale)  # XLA would square a constant on its own.
        pairs = zip(leaves, axes, strict=True)
        return squares([x * jnp.expand_dims(hidden, over).astype(x.dtype) for x, over in pairs])

    def if_needed() -> jax.Array:
        return jax.lax.cond(jnp.all(scale == 1), lambda: total, second_pass)

    if sum(x.size for x in leaves) <= _SMALL:
        total = second_pass()
    else:
        # On an accelerator, a branch would wait for the host.
        total = jax.lax.platform_dependent(cpu=if_needed, default=second_pass)
    root = jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total)))
    return root / jnp.maximum(scale, 1), jnp.minimum(scale, 1)
