"""Cutting an array of any shape into blocks that share a scale."""

import math
from typing import TypeAlias

import jax
import jax.numpy as jnp

Shape: TypeAlias = tuple[int, ...]

# With a 2-byte scale for so many entries, the scales add 3% to the codes.
BLOCK_SIZE = 64


def block_shape(shape: Shape) -> Shape:
    """A tile that divides the shards of as many meshes as possible. It is part of the format.

    It depends on the shape alone, so that a checkpoint opens on any mesh.
    """
    block = [1] * len(shape)
    while math.prod(block) < min(BLOCK_SIZE, math.prod(shape)):
        options = (
            (*_growth(size, side), axis)
            for axis, (size, side) in enumerate(zip(shape, block, strict=True))
            if side < size
        )
        _, factor, axis = max(options)
        block[axis] = min(block[axis] * factor, shape[axis])
    return tuple(block)


def _growth(size: int, side: int) -> tuple[float, int]:
    """A factor for one side of the tile, and how many even ways that axis can still be split."""
    tiles = -(-size // side)
    ways = tiles & -tiles
    odd = next((p for p in (3, 5, 7, 11, 13, 17, 19, 23, 29, 31) if tiles % p == 0), None)
    # An odd factor costs no way of splitting, but makes a tile that fits vector units badly.
    if ways > 16:
        return ways // 2, 2
    if odd and size % side == 0:
        return 12, odd
    return (12, 2) if size % 2 or (tiles % 2 and side > 1 and size % side) else (ways // 2, 2)


def grid_shape(shape: Shape) -> Shape:
    """The number of blocks along each axis. The last of each may be short."""
    return tuple(-(-size // side) for size, side in zip(shape, block_shape(shape), strict=True))


def cut(x: jax.Array) -> jax.Array:
    """Splits each axis in two: which block, and where in it. Short blocks are filled with 0."""
    sides = list(zip(grid_shape(x.shape), block_shape(x.shape), strict=True))
    fill = [(0, tiles * side - size) for (tiles, side), size in zip(sides, x.shape, strict=True)]
    x = jnp.pad(x, fill) if any(after for _, after in fill) else x
    return x.reshape([size for pair in sides for size in pair])


def join(blocks: jax.Array, shape: Shape) -> jax.Array:
    """The inverse of `cut`."""
    whole = [math.prod(blocks.shape[i : i + 2]) for i in range(0, blocks.ndim, 2)]
    return blocks.reshape(whole)[tuple(map(slice, shape))]


def inner_axes(blocks: jax.Array) -> tuple[int, ...]:
    """The axes that run within a block."""
    return tuple(range(1, blocks.ndim, 2))
