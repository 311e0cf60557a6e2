"""Softmax and its relatives, over the groups that a shape defines."""

import functools
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mylib.linalg import _axes
from mylib.linalg._axes import Axes, Shape
from mylib.linalg._primitive import Primitive, as_array, primitive, require_real, to_float


def _hide(x: jax.Array, mask: jax.Array | None, fill: float) -> jax.Array:
    return x if mask is None else jnp.where(mask, x, fill)


class _Parts(NamedTuple):
    peak: jax.Array  # The maximum of each group.
    shifted: jax.Array  # `x - peak`.
    total: jax.Array  # The sum of the exponentials of that, and 1 for an empty group.


def _parts(x: jax.Array, axes: Axes, mask: jax.Array | None) -> _Parts:
    x = _hide(x, mask, -jnp.inf)
    peak = jnp.max(x, axes, keepdims=True, initial=-jnp.inf)
    shifted = _shift(x, peak)
    total = jnp.sum(jnp.exp(shifted), axes, keepdims=True)
    return _Parts(peak, shifted, jnp.where(total == 0, 1, total))


def _shift(x: jax.Array, peak: jax.Array) -> jax.Array:
    peak = jnp.maximum(peak, jnp.finfo(x.dtype).min)
    # At the peak `x - peak` need not be 0: both may be infinite, or XLA may recompute `x` with
    # other rounding.
    return jnp.where(x >= peak, 0, x - peak)


def _softmax(x: jax.Array, axes: Axes, mask: jax.Array | None) -> jax.Array:
    _, shifted, total = _parts(x, axes, mask)
    return jnp.exp(shifted) / total


def _softmax_pullback(
    ct: jax.Array, x: jax.Array, out: jax.Array, axes: Axes, mask: jax.Array | None
) -> jax.Array:
    weighted = out * _hide(ct, mask, 0)
    return weighted - out * jnp.sum(weighted, axes, keepdims=True)


def _log_softmax(x: jax.Array, axes: Axes, mask: jax.Array | None) -> jax.Array:
    _, shifted, total = _parts(x, axes, mask)
    return shifted - jnp.log(total)


def _log_softmax_pullback(
    ct: jax.Array, x: jax.Array, out: jax.Array, axes: Axes, mask: jax.Array | None
) -> jax.Array:
    ct = _hide(ct, mask, 0)
    slope = ct - jnp.exp(out) * jnp.sum(ct, axes, keepdims=True)
    return jnp.where(_parts(x, axes, mask).peak == -jnp.inf, 0, slope)


def _logsumexp(x: jax.Array, axes: Axes, mask: jax.Array | None) -> jax.Array:
    peak, _, total = _parts(x, axes, mask)
    return peak + jnp.log(total)


def _logsumexp_pullback(
    ct: jax.Array, x: jax.Array, out: jax.Array, axes: Axes, mask: jax.Array | None
) -> jax.Array:
    # `exp(x - out)` would be wrong for a large `x`, where `out` has rounded the logarithm away.
    return ct * _SOFTMAX(x, axes, True, mask)


_Choice: TypeAlias = tuple[jax.Array, jax.Array | None]  # An index for each row, and a mask.


def _log_softmax_at(x: jax.Array, axes: Axes, choice: _Choice) -> jax.Array:
    index, mask = choice
    peak, _, total = _parts(x, axes, mask)
    return _shift(jnp.take_along_axis(x, index, axis=-1, mode="clip"), peak) - jnp.log(total)


def _log_softmax_at_pullback(
    ct: jax.Array, x: jax.Array, out: jax.Array, axes: Axes, choice: _Choice
) -> jax.Array:
    index, mask = choice
    is_chosen = jax.lax.broadcasted_iota(index.dtype, x.shape, x.ndim - 1) == index
    return ct * (is_chosen.astype(x.dtype) - _SOFTMAX(x, axes, True, mask))


_SOFTMAX = primitive(_softmax, _softmax_pullback)
_LOG_SOFTMAX = primitive(_log_softmax, _log_softmax_pullback)
_LOGSUMEXP = primitive(_logsumexp, _logsumexp_pullback)
_LOG_SOFTMAX_AT = primitive(_log_softmax_at, _log_softmax_at_pullback)


def log_softmax_at(x: jax.Array, index: jax.Array, mask: jax.Array | None) -> jax.Array:
    """One entry of the log-softmax of each row, without forming the others. For the losses."""
    return _LOG_SOFTMAX_AT(x, (x.ndim - 1,), True, (index[..., None], mask))[..., 0]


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
    return restore(operation(wide, axes, forward_mode, mask).reshape(shape))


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
    return _run(_SOFTMAX, x, _as_mask(where), axes, x.shape, forward_mode)


def log_softmax_as(
    x: ArrayLike, shape: Shape, *, where: ArrayLike | None = None, forward_mode: bool = False
) -> jax.Array:
    """The logarithm of `softmax_as`, accurate where that underflows, and `-inf` where it is 0."""
    x = as_array(x)
    axes, _ = _axes.down_to("log_softmax_as", x.shape, shape)
    return _run(_LOG_SOFTMAX, x, _as_mask(where), axes, x.shape, forward_mode)


def logsumexp_as(
    x: ArrayLike, shape: Shape, *, where: ArrayLike | None = None, forward_mode: bool = False
) -> jax.Array:
    """`log(sum_as(exp(x), shape))` without overflow, over the entries where `where` is true."""
    x = as_array(x)
    axes, shape = _axes.down_to("logsumexp_as", x.shape, shape)
    return _run(_LOGSUMEXP, x, _as_mask(where), axes, shape, forward_mode)
