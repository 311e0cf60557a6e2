"""Kullback-Leibler divergences of predictions from targets, along `axis`.

A class whose target is 0 adds nothing to the logarithmic term, whatever its prediction, and one
where `where` is False adds nothing at all.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mylib._core.arrays import compiled, nonzero
from mylib.linalg._exponentials import hide
from mylib.losses._operands import Axis, mask_of, times, vectors


def _summed(
    term: Callable[..., jax.Array], axis: Axis, where: ArrayLike | None, **pair: Any
) -> jax.Array:
    arrays, axes, restore = vectors(axis, **pair)
    mask = mask_of(where, jnp.broadcast_shapes(*(x.shape for x in arrays)))
    # The inputs are hidden too, or a NaN among them would reach the gradient.
    return restore(jnp.sum(hide(term(*(hide(x, mask, 1) for x in arrays)), mask, 0), axes))


def _relative_entropy(log_q: jax.Array, p: jax.Array) -> jax.Array:
    return times(p, jnp.log(nonzero(p)) - log_q)


@compiled("axis")
def kl_divergence(
    log_predictions: ArrayLike, targets: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None
) -> jax.Array:
    """`sum(targets * (log(targets) - log_predictions))`. Kullback and Leibler, 1951."""
    return _summed(_relative_entropy, axis, where, log_predictions=log_predictions, targets=targets)


@compiled("axis")
def kl_divergence_with_log_targets(
    log_predictions: ArrayLike,
    log_targets: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
) -> jax.Array:
    """`kl_divergence` from the targets `exp(log_targets)`."""

    def term(log_q: jax.Array, log_p: jax.Array) -> jax.Array:
        counts = log_p != -jnp.inf
        return hide(jnp.exp(log_p) * hide(log_p - log_q, counts, 0), counts, 0)

    return _summed(term, axis, where, log_predictions=log_predictions, log_targets=log_targets)


@compiled("axis")
def generalized_kl_divergence(
    log_predictions: ArrayLike, targets: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None
) -> jax.Array:
    """`kl_divergence + sum(predictions - targets)`, which is never negative, normalised or not."""

    def term(log_q: jax.Array, p: jax.Array) -> jax.Array:
        return _relative_entropy(log_q, p) + (jnp.exp(log_q) - p)

    return _summed(term, axis, where, log_predictions=log_predictions, targets=targets)
