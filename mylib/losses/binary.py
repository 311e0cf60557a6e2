"""Losses for yes-or-no predictions, entry by entry."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mylib._core import checks
from mylib._core.arrays import compiled, nonzero
from mylib._core.types import Scalar
from mylib.losses._operands import entrywise, mismatch, times


def _sides(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`|x|`, and the weight that the label puts on the side that `x` does not favour."""
    return jnp.where(x >= 0, x, -x), jnp.where(x >= 0, 1 - y, y)


@compiled()
def sigmoid_binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """`-labels * log(p) - (1 - labels) * log(1 - p)`, where `p = sigmoid(logits)`.

    Labels are probabilities or booleans. An infinite logit on the right side costs 0.
    """
    (x, y), restore = entrywise(logits=logits, labels=labels)
    size, against = _sides(x, y)
    return restore(jnp.log1p(jnp.exp(-size)) + times(against, size))


@compiled(alpha=checks.fraction, gamma=checks.non_negative)
def sigmoid_focal_loss(
    logits: ArrayLike, labels: ArrayLike, *, alpha: Scalar | None = None, gamma: Scalar = 2.0
) -> jax.Array:
    """The binary cross-entropy times `miss**gamma`, where `miss` is the chance of a wrong guess.

    Lin et al., 2017, arXiv:1708.02002.

    Args:
      logits: Log-odds.
      labels: Probabilities or booleans.
      alpha: The weight of positive labels; negative ones get `1 - alpha`. None gives both 1.
      gamma: How strongly easy examples are discounted.
    """
    (x, y), restore = entrywise(logits=logits, labels=labels)
    size, against = _sides(x, y)
    odds = jnp.exp(-size)
    miss = (against + (1 - against) * odds) / (1 + odds)
    # Where the miss is 0 so is the loss, and the power's derivative may be infinite.
    weight = nonzero(miss) ** gamma
    weight = jnp.where(jnp.isinf(x), jax.lax.stop_gradient(weight), weight)
    if alpha is not None:
        weight *= alpha * y + (1 - alpha) * (1 - y)
    return restore(times(weight, jnp.log1p(odds) + times(against, size)))


@compiled()
def hinge_loss(predictor_outputs: ArrayLike, targets: ArrayLike) -> jax.Array:
    """`max(0, 1 - predictor_outputs * targets)`, for targets of -1 and 1."""
    (x, y), restore = entrywise(predictor_outputs=predictor_outputs, targets=targets)
    return restore(jnp.maximum(0, 1 - x * y))


@compiled()
def perceptron_loss(predictor_outputs: ArrayLike, targets: ArrayLike) -> jax.Array:
    """`max(0, -predictor_outputs * targets)`, for targets of -1 and 1 in the same shape."""
    given = dict(predictor_outputs=predictor_outputs, targets=targets)
    if jnp.shape(predictor_outputs) != jnp.shape(targets):
        raise mismatch(given, "Give them one shape.")
    (x, y), restore = entrywise(**given)
    return restore(jnp.maximum(0, -x * y))


@compiled()
def sparsemax_loss(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """The two-class sparsemax loss. Martins and Astudillo, 2016, arXiv:1602.02068.

    With `m` the logit in favour of the label, it is 0 for `m > 1`, `-m` for `m < -1`, and
    `(1 - m)**2 / 4` between. A label above 0 is positive, so 0 and -1 both mean negative.
    """
    (x, y), restore = entrywise(logits=logits, labels=labels)
    margin = jnp.where(y > 0, x, -x)
    shortfall = jnp.where(jnp.abs(margin) >= 1, 0, 1 - margin)
    return restore(jnp.where(margin <= -1, -margin, shortfall * shortfall / 4))
