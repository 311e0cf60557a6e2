"""A loss for ordering lists."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mylib._core.arrays import compiled
from mylib._core.dtypes import wide
from mylib.losses._log_likelihood import weighted_log_softmax
from mylib.losses._operands import entrywise, mask_of, unwidened, vectors


@compiled()
def _losses(x: jax.Array, y: jax.Array, mask: jax.Array | None) -> jax.Array:
    return -weighted_log_softmax((x.ndim - 1,), x, y, mask)


def ranking_softmax_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduce_fn: Callable[..., jax.Array] | None = jnp.mean,
) -> jax.Array:
    """`-sum(weights * labels * log_softmax(logits))` for each list. Bruch et al., 2019.

    Args:
      logits: The items' scores, with each list along the last axis.
      labels: The items' relevance.
      where: False for items to leave out. A list with no others does not count.
      weights: A weight for each item.
      reduce_fn: Called as `reduce_fn(losses, where=lists_that_count)`. If no list counts the result
        is 0. None returns each list's loss.
    """
    (x, y), _, restore = vectors(-1, "", unwidened, logits=logits, labels=labels)
    if weights is not None:
        (y, factors), _ = entrywise(labels=y, weights=weights)
        y = (y * factors).astype(wide(x.dtype))
    if x.shape != y.shape:
        x, y = jnp.broadcast_arrays(x, y)
    mask = mask_of(where, x.shape)
    losses = _losses(x, y, mask)
    if reduce_fn is None:
        return restore(losses)
    if mask is None:
        return restore(jnp.asarray(reduce_fn(losses, where=None)))
    counts = mask.any(-1)
    return restore(jnp.where(counts.any(), reduce_fn(losses, where=counts), 0))
