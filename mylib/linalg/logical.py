"""Whether all or any entries are other than zero."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mylib.linalg import _axes
from mylib.linalg._axes import Axes, Axis
from mylib.linalg._primitive import as_array


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _holds(x: jax.Array, axes: Axes, shape: tuple[int, ...], for_all: bool) -> jax.Array:
    # A cast to bool would look at the real part alone.
    truth = x != jnp.zeros((), x.dtype)
    return (jnp.all if for_all else jnp.any)(truth, axes).reshape(shape)


def reduce_all(x: ArrayLike, axis: Axis = None, keepdims: bool = False) -> jax.Array:
    """Whether every entry along `axis` is other than zero, as NaN and `1j` are."""
    x = as_array(x)
    return _holds(x, *_axes.along(x.shape, axis, keepdims), True)


def reduce_any(x: ArrayLike, axis: Axis = None, keepdims: bool = False) -> jax.Array:
    """Whether any entry along `axis` is other than zero."""
    x = as_array(x)
    return _holds(x, *_axes.along(x.shape, axis, keepdims), False)
