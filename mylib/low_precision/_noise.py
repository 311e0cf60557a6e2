"""Random bits for rounding, at a few instructions an entry."""

import math

import jax
import jax.numpy as jnp
import numpy as np


def scramble(x: jax.Array) -> jax.Array:
    """A one-to-one map of uint32 whose upper bits each depend on all of the input."""
    x = x * np.uint32(0x9E3779B1)
    return (x ^ (x >> 15)) * np.uint32(0x85EBCA6B)


def bits_like(x: jax.Array, seed: jax.Array) -> jax.Array:
    """A uint32 for each entry, whatever the sharding. Each is uniform if the seed is.

    `jax.random.bits` would take several times as long as the rest of the step.
    """
    position = jnp.zeros_like(x, jnp.uint32)
    for axis in range(x.ndim):
        stride = np.uint32(math.prod(x.shape[axis + 1 :]) % 2**32)
        position += stride * jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis)
    return scramble(position + seed)
