"""Losses that compare vectors by angle or by distance."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mylib._core import checks
from mylib._core.arrays import Restore, compiled, floats, nonzero, reciprocal
from mylib._core.dtypes import widen
from mylib._core.norms import length
from mylib._core.types import Scalar
from mylib.linalg import logsumexp_as, reduce_max
from mylib.linalg._axes import Axes
from mylib.linalg._exponentials import hide
from mylib.linalg._matrices import matmul
from mylib.losses._operands import Axis, mask_of, unwidened, vectors
from mylib.losses.binary import sigmoid_binary_cross_entropy


def _direction(x: jax.Array, axes: Axes, least: Scalar = 0.0) -> jax.Array:
    return widen(x) * reciprocal(jnp.maximum(length(x, axes), least))


def _cosines(
    predictions: ArrayLike, targets: ArrayLike, epsilon: Scalar, axis: Axis, where: ArrayLike | None
) -> tuple[jax.Array, Restore]:
    arrays, axes, restore = vectors(axis, "", unwidened, predictions=predictions, targets=targets)
    mask = mask_of(where, jnp.broadcast_shapes(*(x.shape for x in arrays)))
    x, y = (_direction(hide(array, mask, 0), axes, epsilon**0.5) for array in arrays)
    return jnp.sum(x * y, axes), restore


@compiled("axis", epsilon=checks.non_negative)
def cosine_similarity(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    epsilon: Scalar = 0.0,
    axis: Axis = -1,
    where: ArrayLike | None = None,
) -> jax.Array:
    """The cosine of the angle between two vectors, or 0 if one of them is zero.

    Args:
      predictions: Vectors along `axis`.
      targets: Vectors of the same size. The other axes broadcast.
      epsilon: The least that a squared norm is taken to be.
      axis: The axis or axes of the vectors.
      where: False for entries to leave out.
    """
    cosines, restore = _cosines(predictions, targets, epsilon, axis, where)
    return restore(cosines)


@compiled("axis", epsilon=checks.non_negative)
def cosine_distance(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    epsilon: Scalar = 0.0,
    axis: Axis = -1,
    where: ArrayLike | None = None,
) -> jax.Array:
    """`1 - cosine_similarity`."""
    cosines, restore = _cosines(predictions, targets, epsilon, axis, where)
    return restore(1 - cosines)


@compiled(temperature=checks.positive)
def ntxent(embeddings: ArrayLike, labels: ArrayLike, temperature: Scalar = 0.07) -> jax.Array:
    """The contrastive loss of SimCLR. Chen et al., 2020, arXiv:2002.05709.

    For each ordered pair with one label, it is the cross-entropy of picking the second, by its
    cosine with the first, from among itself and all that have another label. The result is the mean
    over such pairs, or 0 if there are none.

    Args:
      embeddings: A vector for each example, of shape `(n, features)`.
      labels: The class of each example, of shape `(n,)`.
      temperature: What the cosines are divided by.
    """
    (x,), restore = floats(embeddings=embeddings)
    if x.ndim != 2 or jnp.shape(labels) not in (x.shape[:1], (len(x), 1)):
        raise ValueError(
            "embeddings and labels must have the shapes (n, features) and (n,), with the same "
            f"leading dimension, but they have {x.shape} and {jnp.shape(labels)}."
        )
    unit, labels = _direction(x, (1,)), jnp.ravel(labels)
    # Dividing by the temperature magnifies what an accelerator's rounded product would lose.
    logits = matmul(unit / temperature, unit.T)
    same = labels[:, None] == labels[None, :]
    rivals = logsumexp_as(logits, (len(x), 1), where=~same, forward_mode=True)
    pairs = same & ~jnp.eye(len(x), dtype=bool)
    losses = hide(sigmoid_binary_cross_entropy(logits - rivals, 1), pairs, 0)
    return restore(jnp.sum(losses) / nonzero(jnp.sum(pairs, dtype=x.dtype)))


@compiled("axis", "norm_degree", norm_degree=checks.positive, eps=checks.non_negative)
def triplet_margin_loss(
    anchors: ArrayLike,
    positives: ArrayLike,
    negatives: ArrayLike,
    axis: int = -1,
    norm_degree: float = 2,
    margin: Scalar = 1.0,
    eps: float = 1e-06,
) -> jax.Array:
    """`max(0, d(anchors, positives) - d(anchors, negatives) + margin)`. Balntas et al., 2016.

    With `p` for `norm_degree`, which may be infinite, `d(x, y) = (sum(|x - y|**p) + eps)**(1 / p)`.
    """
    given = dict(anchors=anchors, positives=positives, negatives=negatives)
    (anchor, positive, negative), axes, restore = vectors(axis, "", unwidened, **given)

    def distance(other: jax.Array) -> jax.Array:
        if isinstance(norm_degree, float) and math.isinf(norm_degree):
            return reduce_max(jnp.abs(widen(anchor) - widen(other)), axes, forward_mode=True)
        return length(anchor, axes, norm_degree, eps, other).squeeze(axes)

    return restore(jnp.maximum(distance(positive) - distance(negative) + margin, 0))
