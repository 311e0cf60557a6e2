"""Cross-entropies, for predicting one class out of several."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mylib._core import checks
from mylib._core.arrays import compiled, nonzero
from mylib._core.compiler import widen_for_reduction
from mylib._core.dtypes import wide, widen
from mylib._core.types import Scalar
from mylib.linalg._axes import Axes
from mylib.linalg._exponentials import SOFTMAX, hide, less_expected
from mylib.losses._log_likelihood import log_softmax_at, weighted_log_softmax
from mylib.losses._operands import Axis, axes_of, indices, mask_of, times, unwidened, vectors

_FOR_INDICES = "For class indices, use softmax_cross_entropy_with_integer_labels."
_FOR_PROBABILITIES = "For probabilities or one-hot labels, use softmax_cross_entropy."


@compiled("axis")
def softmax_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None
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
    arrays, axes, restore = vectors(axis, _FOR_INDICES, unwidened, logits=logits, labels=labels)
    x, y = jnp.broadcast_arrays(*arrays)
    return restore(-weighted_log_softmax(axes, x, y, mask_of(where, x.shape, axes)))


def safe_softmax_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """`softmax_cross_entropy` along the last axis. Both allow `-inf` where the label is 0."""
    return softmax_cross_entropy(logits, labels)


@compiled("axis", label_smoothing=checks.fraction)
def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
    *,
    label_smoothing: Scalar | None = None,
) -> jax.Array:
    """`-log_softmax(logits)[label]` for each example.

    A negative label, such as -100, marks padding: its loss and gradient are 0. So it is with a
    label whose class `where` leaves out. A label beyond the last class gives NaN.

    Args:
      logits: Unnormalised log-probabilities.
      labels: Integers, in the shape of `logits` without the class axes.
      axis: The axis of the classes. Several are flattened, in the order given.
      where: False for classes to leave out, or, without the class axes, for whole examples.
      label_smoothing: The share of each label that is spread evenly over all the classes that
        count, as by `smooth_labels`.

    Returns:
      A loss for each example, in the shape of `labels`.

    >>> logits, labels = jnp.log(jnp.array([[0.5, 0.5], [0.9, 0.1]])), jnp.array([0, 0])
    >>> loss = mylib.softmax_cross_entropy_with_integer_labels
    >>> loss(logits, labels, label_smoothing=0.1).round(2)
    Array([0.69, 0.22], dtype=float32)
    """
    (x,), restore = unwidened(logits=logits)
    axes = axes_of(axis, x.ndim)
    examples = tuple(size for i, size in enumerate(x.shape) if i not in axes)
    classes = math.prod(x.shape[i] for i in axes)
    labels = indices(labels, examples, _FOR_PROBABILITIES)

    def classes_last(array: jax.Array) -> jax.Array:
        return jnp.moveaxis(array, axes, range(-len(axes), 0)).reshape(*examples, classes)

    mask = mask_of(where, x.shape, axes)
    counts = labels >= 0
    if mask is not None:
        mask = classes_last(mask)
        counts &= jnp.take_along_axis(mask, labels[..., None], axis=-1, mode="clip")[..., 0]
    x = classes_last(x)
    loss = -log_softmax_at(x, labels, mask)
    if label_smoothing is not None:
        share = jnp.asarray(label_smoothing, loss.dtype)
        loss = times(1 - share, loss) - times(share, _mean_log_softmax(x, mask))
    return restore(jnp.where(counts, loss * jnp.where(labels < classes, 1, jnp.nan), 0))


def _mean_log_softmax(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    total = weighted_log_softmax((x.ndim - 1,), x, jnp.ones_like(x), mask)
    return total / (x.shape[-1] if mask is None else nonzero(mask.sum(-1, total.dtype)))


@compiled("axis", epsilon=checks.finite)
def poly_loss_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    epsilon: Scalar = 2.0,
    axis: Axis = -1,
    where: ArrayLike | None = None,
) -> jax.Array:
    """Poly-1: the cross-entropy plus `epsilon * sum(labels * (1 - softmax(logits)))`.

    Leng et al., 2022, arXiv:2204.12511. `where` is False for classes to leave out.
    """
    arrays, axes, restore = vectors(
        axis, "Pass one-hot labels.", unwidened, logits=logits, labels=labels
    )
    x, y = jnp.broadcast_arrays(*arrays)
    mask = mask_of(where, x.shape)
    return restore(_poly(axes, x, hide(y, mask, 0), jnp.asarray(epsilon, wide(x.dtype)), mask))


def _poly_value(
    axes: Axes, x: jax.Array, y: jax.Array, epsilon: jax.Array, mask: jax.Array | None
) -> jax.Array:
    # `sum(y * (1 - p))` goes by predicted class, as `1 - p` would cancel for a confident one.
    others = widen_for_reduction(y).sum(axes, keepdims=True) - widen(y)
    missed = jnp.sum(SOFTMAX(x, axes, True, mask) * others, axes)
    return epsilon * missed - weighted_log_softmax(axes, x, y, mask)


_poly = jax.custom_jvp(_poly_value, nondiff_argnums=(0,))


@_poly.defjvp
def _poly_jvp(axes: Axes, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """The logits' slope is that of one cross-entropy, with reweighted labels."""
    (x, y, epsilon, mask), (dx, dy, d_epsilon, _) = primals, tangents
    out, change = jax.jvp(
        lambda y, epsilon: _poly_value(axes, x, y, epsilon, mask), (y, epsilon), (dy, d_epsilon)
    )
    p = SOFTMAX(x, axes, True, mask)
    slope = less_expected(widen(y) * (1 + epsilon * p), p, axes)
    return out, change - jnp.sum(slope * widen(dx), axes)


@compiled("axis", alpha=checks.fraction)
def smooth_labels(
    labels: ArrayLike, alpha: Scalar, *, axis: Axis = -1, where: ArrayLike | None = None
) -> jax.Array:
    """`(1 - alpha) * labels + alpha / classes`. Szegedy et al., 2015, arXiv:1512.00567.

    Classes where `where` is False are not counted, and get no share of `alpha`.

    >>> mylib.smooth_labels(jnp.array([1.0, 0.0, 0.0]), 0.5, where=jnp.array([True, True, False]))
    Array([0.75, 0.25, 0.  ], dtype=float32)
    """
    (y,), axes, restore = vectors(axis, labels=labels)
    mask = mask_of(where, y.shape)
    if mask is None:
        return restore((1 - alpha) * y + alpha / max(math.prod(y.shape[i] for i in axes), 1))
    classes = jnp.maximum(jnp.sum(mask, axes, y.dtype, keepdims=True), 1)
    return restore((1 - alpha) * y + hide(alpha / classes, mask, 0))
