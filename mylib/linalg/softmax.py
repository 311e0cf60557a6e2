"""Softmax and its relatives, over the groups that a shape defines."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mylib._core import dtypes
from mylib.linalg import _axes
from mylib.linalg._axes import Axes, Shape
from mylib.linalg._exponentials import LOG_SOFTMAX, LOGSUMEXP, SOFTMAX
from mylib.linalg._primitive import Primitive, as_array, require_real, to_float


@functools.partial(jax.jit, static_argnums=(0, 3, 4, 5), inline=True)
def _run(
    operation: Primitive,
    x: jax.Array,
    mask: jax.Array | None,
    axes: Axes,
    shape: tuple[int, ...],
    forward_mode: bool,
) -> jax.Array:
    require_real(x)
    if mask is not None:
        if not _axes.broadcasts(mask.shape, x.shape):
            raise ValueError(
                f"where has shape {mask.shape}, which does not broadcast to {x.shape}."
            )
        mask = jnp.broadcast_to(mask.astype(bool), x.shape)
    wide, restore = to_float(x)
    x = x if dtypes.is_half(x) else wide  # XLA would store a float32 copy.
    return restore(operation(x, axes, forward_mode, mask).reshape(shape))


def _as_mask(where: ArrayLike | None) -> jax.Array | None:
    return None if where is None else as_array(where)


def softmax_as(
    x: ArrayLike, shape: Shape, *, where: ArrayLike | None = None, forward_mode: bool = False
) -> jax.Array:
    """`exp(x)`, scaled so that `sum_as(result, shape)` is all ones.

    Entries that are `+inf` share their group's weight equally. Entries that are `-inf`, or where
    `where` is false, get 0. A group with no others gets zeros, with a zero gradient.

    >>> mylib.linalg.softmax_as(jnp.array([[0.0, 0.0], [jnp.inf, 0.0]]), (2, 1))
    Array([[0.5, 0.5],
           [1. , 0. ]], dtype=float32)
    """
    x = as_array(x)
    axes, _ = _axes.down_to("softmax_as", x.shape, shape)
    return _run(SOFTMAX, x, _as_mask(where), axes, x.shape, forward_mode)


def log_softmax_as(
    x: ArrayLike, shape: Shape, *, where: ArrayLike | None = None, forward_mode: bool = False
) -> jax.Array:
    """The logarithm of `softmax_as`, accurate where that underflows, and `-inf` where it is 0."""
    x = as_array(x)
    axes, _ = _axes.down_to("log_softmax_as", x.shape, shape)
    return _run(LOG_SOFTMAX, x, _as_mask(where), axes, x.shape, forward_mode)


def logsumexp_as(
    x: ArrayLike, shape: Shape, *, where: ArrayLike | None = None, forward_mode: bool = False
) -> jax.Array:
    """`log(sum_as(exp(x), shape))` without overflow, over the entries where `where` is true."""
    x = as_array(x)
    axes, shape = _axes.down_to("logsumexp_as", x.shape, shape)
    return _run(LOGSUMEXP, x, _as_mask(where), axes, shape, forward_mode)
