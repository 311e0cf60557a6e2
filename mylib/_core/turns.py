"""Making large pieces of work take turns, so that their temporaries share memory.

XLA's CPU compiler starts all independent work at once, and ignores `optimization_barrier`. Only a
real dependency makes one piece wait for another.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from mylib._core.types import Tree

# The compiler takes ready operations breadth first, so each wait lets others get a few steps on.
_WAITS = 3


def finished(result: jax.Array) -> jax.Array:
    """True, but not known to the compiler until `result` has been computed."""
    entry = jnp.abs(jax.lax.stop_gradient(result)[(0,) * result.ndim])
    # This loop never runs. Nothing fuses through it, and the readers of `result` overtake it.
    return ~(jax.lax.while_loop(lambda x: x < 0, jnp.negative, entry) < 0)


def consumed(result: jax.Array, waits: int = _WAITS) -> jax.Array:
    """As `finished`, but later than the readers of `result` that themselves wait for `finished`."""
    for _ in range(waits):
        result = finished(result).astype(jnp.float32)
    return result > 0


def after(ready: jax.Array | None, x: jax.Array) -> jax.Array:
    """`x`, once `ready` is known. Elementwise work that leads to `x` is put off with it."""
    # Inside `shard_map`, an array that all devices have in common must not come to vary.
    if ready is None or not _varies_along(ready) <= _varies_along(x):
        return x
    return jnp.where(ready, x, 0)


def _varies_along(x: jax.Array) -> frozenset:
    return jax.typeof(x).manual_axis_type.varying


def in_windows(
    visit: Callable[[Tree, jax.Array | int, int, jax.Array | None], Tree],
    carry: Tree,
    length: int,
    most: int,
) -> Tree:
    """Goes through `range(length)` in a loop, by windows of equal size, `most` at the largest.

    `visit(carry, start, size, is_new)` returns the next carry. Where no fair size divides `length`
    the last window overlaps the one before, and `is_new` marks the entries not yet visited.
    """
    if length <= most:
        return visit(carry, 0, length, None)
    fewest = -(-length // most)
    count = next((n for n in range(fewest, 2 * fewest + 1) if length % n == 0), fewest)
    size = -(-length // count)

    def window(carry: Tree, first_new: jax.Array) -> tuple[Tree, None]:
        start = jnp.minimum(first_new, length - size)
        is_new = start + jnp.arange(size) >= first_new if length % size else None
        return visit(carry, start, size, is_new), None

    return jax.lax.scan(window, carry, jnp.arange(0, length, size))[0]
