"""Sums and means, along axes or down to a shape."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mylib._core import dtypes
from mylib.linalg import _axes
from mylib.linalg._axes import Axes, Axis, Shape
from mylib.linalg._primitive import as_array, primitive, to_float


def _value(x: jax.Array, axes: Axes, mask: None) -> jax.Array:
    return jnp.sum(x, axes, keepdims=True)


def _pullback(ct: jax.Array, x: jax.Array, out: jax.Array, axes: Axes, mask: None) -> jax.Array:
    return jnp.ones_like(x) * ct


_SUM = primitive(_value, _pullback)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4), inline=True)
def _total(
    x: jax.Array, axes: Axes, shape: tuple[int, ...], is_mean: bool, forward_mode: bool
) -> jax.Array:
    if not is_mean and not dtypes.is_inexact(x):
        return _value(x, axes, None).reshape(shape)
    wide, restore = to_float(x)
    total = _SUM(wide, axes, forward_mode).reshape(shape)
    return restore(total / float(math.prod(x.shape[axis] for axis in axes)) if is_mean else total)


def reduce_sum(
    x: ArrayLike, axis: Axis = None, keepdims: bool = False, *, forward_mode: bool = False
) -> jax.Array:
    """The sum along `axis`, or of everything. Half precision accumulates in float32."""
    x = as_array(x)
    return _total(x, *_axes.along(x.shape, axis, keepdims), False, forward_mode)


def reduce_mean(
    x: ArrayLike, axis: Axis = None, keepdims: bool = False, *, forward_mode: bool = False
) -> jax.Array:
    """The mean along `axis`, or of everything. Integers give float32."""
    x = as_array(x)
    return _total(x, *_axes.along(x.shape, axis, keepdims), True, forward_mode)


def sum_as(x: ArrayLike, shape: Shape, *, forward_mode: bool = False) -> jax.Array:
    """Sums `x` down to `shape`, over the axes along which `shape` would broadcast to it.

    >>> mylib.linalg.sum_as(jnp.ones((2, 3)), (3,))
    Array([2., 2., 2.], dtype=float32)
    """
    x = as_array(x)
    return _total(x, *_axes.down_to("sum_as", x.shape, shape), False, forward_mode)


def mean_as(x: ArrayLike, shape: Shape, *, forward_mode: bool = False) -> jax.Array:
    """As `sum_as`, with the mean of each group."""
    x = as_array(x)
    return _total(x, *_axes.down_to("mean_as", x.shape, shape), True, forward_mode)
