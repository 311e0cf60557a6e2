"""A normal distribution with independent entries."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mylib._core.arrays import floats


class DiagonalNormal:
    """What `multi_normal` returns. `params` is `[loc, log_scale]`."""

    def __init__(self, loc: ArrayLike, log_scale: ArrayLike) -> None:
        self.loc, self.log_scale = self.params = [jnp.asarray(loc), jnp.asarray(log_scale)]
        self._shape = jnp.broadcast_shapes(self.loc.shape, self.log_scale.shape)

    def sample(self, shape: Sequence[int], key: jax.Array) -> jax.Array:
        """Draws, along leading axes of this shape. They are differentiable in the parameters."""
        (loc, log_scale), _ = floats(loc=self.loc, log_scale=self.log_scale)
        z = jax.random.normal(key, (*shape, *self._shape), loc.dtype)
        loc, scale = (jnp.broadcast_to(x, z.shape) for x in (loc, jnp.exp(log_scale)))
        return loc + scale * z

    def log_prob(self, x: ArrayLike) -> jax.Array:
        """The joint log-density of the last axes of `x`, those that the parameters have."""
        (x, loc, log_scale), _ = floats(x=x, loc=self.loc, log_scale=self.log_scale)
        x, loc, scale, log_scale = jnp.broadcast_arrays(x, loc, jnp.exp(log_scale), log_scale)
        axes = tuple(range(x.ndim - len(self._shape), x.ndim))
        return -jnp.sum(((x - loc) / scale) ** 2 / 2 + log_scale + math.log(math.tau) / 2, axes)


def multi_normal(loc: ArrayLike, log_scale: ArrayLike) -> DiagonalNormal:
    """The normal distribution with mean `loc` and standard deviations `exp(log_scale)`.

    It has `sample(shape, key)` and `log_prob(x)`, whose results are float32 or better.
    """
    return DiagonalNormal(loc, log_scale)
