"""Losses for predicting one class out of several."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from mylib._core import dtypes
from mylib.linalg._primitive import as_array, to_float
from mylib.losses._log_likelihood import log_softmax_at, weighted_log_softmax


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] | None = -1,
    where: ArrayLike | None = None,
) -> jax.Array:
    """`-sum(labels * log_softmax(logits))` over the classes.

    A class with label 0 adds nothing, even if its logit is `-inf`.

    Args:
      logits: Unnormalised log-probabilities.
      labels: The probability of each class, such as a one-hot vector.
      axis: The axis or axes of the classes.
      where: False for classes to leave out, or, without the class axes, for whole examples.

    >>> mylib.softmax_cross_entropy(jnp.array([-jnp.inf, 0.0, 0.0]), jnp.array([0, 1, 0])).round(3)
    Array(0.693, dtype=float32)
    """
    return _with_probabilities(as_array(logits), as_array(labels), *_options(axis, where))


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
) -> jax.Array:
    """`-log_softmax(logits)[label]` for each example.

    A negative label, such as -100, marks padding: its loss and gradient are 0. So it is with a
    label whose class `where` leaves out. A label beyond the last class gives NaN.

    Args:
      logits: Unnormalised log-probabilities.
      labels: Integers, in the shape of `logits` without the class axes.
      axis: The axis of the classes. Several are flattened, in the order given.
      where: False for classes to leave out, or, without the class axes, for whole examples.
    """
    return _with_indices(as_array(logits), as_array(labels), *_options(axis, where))


def _options(
    axis: int | tuple[int, ...] | None, where: ArrayLike | None
) -> tuple[int | tuple[int, ...] | None, jax.Array | None]:
    hashable_axis = tuple(axis) if isinstance(axis, list) else axis
    return hashable_axis, None if where is None else as_array(where)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _with_probabilities(
    logits: jax.Array,
    labels: jax.Array,
    axis: int | tuple[int, ...] | None,
    where: jax.Array | None,
) -> jax.Array:
    shapes = logits.shape, labels.shape
    ndim = max(map(len, shapes))
    axes = _class_axes(axis, ndim)
    ours, theirs = ((1,) * (ndim - len(shape)) + shape for shape in shapes)
    for i, sizes in enumerate(zip(ours, theirs, strict=True)):
        if sizes[0] != sizes[1] and (i in axes or 1 not in sizes):
            raise ValueError(
                f"labels of shape {labels.shape} do not fit logits of shape {logits.shape}. For "
                "class indices, use softmax_cross_entropy_with_integer_labels."
            )
    shape, dtype = jnp.broadcast_shapes(*shapes), dtypes.wide(logits.dtype, labels.dtype)
    x, weights = (jnp.broadcast_to(dtypes.cast(a, dtype), shape) for a in (logits, labels))
    loss = -weighted_log_softmax(axes, x, weights, _class_mask(where, shape, axes))
    floats = [a.dtype for a in (logits, labels) if dtypes.is_inexact(a) and not a.weak_type]
    return dtypes.cast(loss, functools.reduce(dtypes.promoted, floats) if floats else dtype)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _with_indices(
    logits: jax.Array, labels: jax.Array, axis: int | tuple[int, ...], where: jax.Array | None
) -> jax.Array:
    axes = _class_axes(axis, logits.ndim)
    examples = tuple(size for i, size in enumerate(logits.shape) if i not in axes)
    if dtypes.is_inexact(labels) or labels.shape != examples:
        raise ValueError(
            f"labels must be integers of shape {examples} for logits of shape {logits.shape}, but "
            f"they are {labels.dtype} of shape {labels.shape}. For probabilities or one-hot "
            "labels, use softmax_cross_entropy."
        )
    classes = math.prod(logits.shape[i] for i in axes)
    # A narrow dtype, as bytes have, may not hold the number of classes.
    labels = labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels

    def classes_last(x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(jnp.broadcast_to(x, logits.shape), axes, range(-len(axes), 0))
        return x.reshape(*examples, classes)

    wide, restore = to_float(classes_last(logits))
    mask = _class_mask(where, logits.shape, axes)
    counts = labels >= 0
    if mask is not None:
        mask = classes_last(mask)
        counts &= jnp.take_along_axis(mask, labels[..., None], axis=-1, mode="clip")[..., 0]
    loss = -log_softmax_at(wide, labels, mask)
    return restore(jnp.where(counts, loss * jnp.where(labels < classes, 1, jnp.nan), 0))


def _class_axes(axis: int | tuple[int, ...] | None, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim, "axis")


def _class_mask(
    where: jax.Array | None, shape: tuple[int, ...], axes: tuple[int, ...]
) -> jax.Array | None:
    if where is None:
        return None
    if where.ndim == len(shape) - len(axes):
        where = jnp.expand_dims(where, axes)
    try:
        return jnp.broadcast_to(where.astype(bool), shape)
    except ValueError as error:
        raise ValueError(
            f"where must broadcast to the logits' shape {shape}, with or without the class axes."
        ) from error
