"""Cutting an array of any shape into blocks that share a scale."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import TypeAlias

import jax
import jax.numpy as jnp

Shape: TypeAlias = tuple[int, ...]

# With a 2-byte scale for so many entries, the scales add 3% to the codes.
BLOCK_SIZE = 64
# XLA's CPU compiler stores the input of a reduction over a longer side.
_LONGEST_FUSED = 32


@functools.cache
def block_shape(shape: Shape) -> Shape:
    """A tile that divides the shards of as many meshes as possible. It is part of the format.

    It depends on the shape alone, so that a checkpoint opens on any mesh.
    """

    def merit(block: Shape) -> tuple:
        pairs = list(zip(shape, block, strict=True))
        # The most ways, as a power of two, that each axis can be split without cutting a tile.
        ways = [1 if size % side else _even_part(size // side) for size, side in pairs]
        return (
            min(math.prod(block), BLOCK_SIZE),
            math.prod(min(count, 8) for count in ways),
            all(size % side == 0 for size, side in pairs),
            max(block) <= _LONGEST_FUSED,
            min(_even_part(block[-1]), 8),  # It fills a vector register.
            -math.prod(block),
            sorted(ways),
            block,
        )

    return max(_tiles(shape, 4 * BLOCK_SIZE), key=merit)


def _even_part(n: int) -> int:
    return n & -n


def _tiles(shape: Shape, most: int) -> Iterator[Shape]:
    if not shape:
        yield ()
        return
    for side in range(1, min(shape[0], most) + 1):
        if shape[0] % side == 0 or _even_part(side) == side:
            yield from ((side, *rest) for rest in _tiles(shape[1:], most // side))


def grid_shape(shape: Shape) -> Shape:
    """The number of blocks along each axis. The last of each may be short."""
    return tuple(-(-size // side) for size, side in zip(shape, block_shape(shape), strict=True))


def _cut_shape(shape: Shape) -> Shape:
    """Each axis as two: which block, and where in it."""
    return tuple(
        n for pair in zip(grid_shape(shape), block_shape(shape), strict=True) for n in pair
    )


def _filled_shape(shape: Shape) -> Shape:
    return tuple(map(operator.mul, grid_shape(shape), block_shape(shape)))


def maxima(x: jax.Array) -> jax.Array:
    """The largest entry of each block of an unsigned array."""
    fill = [(0, whole - size) for whole, size in zip(_filled_shape(x.shape), x.shape, strict=True)]
    blocks = jnp.pad(x, fill).reshape(_cut_shape(x.shape))
    return blocks.max(tuple(range(1, blocks.ndim, 2)))


def spread(values: jax.Array, shape: Shape) -> jax.Array:
    """Gives each entry its block's value. Reshaping the codes would make XLA copy them."""
    blocks = jax.lax.broadcast_in_dim(values, _cut_shape(shape), range(0, 2 * len(shape), 2))
    return blocks.reshape(_filled_shape(shape))[tuple(map(slice, shape))]
