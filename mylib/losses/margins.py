"""Fenchel-Young losses: a maximum over all outputs, less the score of the right one.

Where labels are integers, a negative one marks padding, with a loss and gradient of 0, and one
beyond the last class gives NaN.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mylib._core import simplex
from mylib._core.arrays import compiled
from mylib.linalg import reduce_max
from mylib.losses._operands import by_label, times, vectors

_Pair = tuple[jax.Array, jax.Array]


def _is_label(x: jax.Array, label: jax.Array) -> jax.Array:
    return jax.lax.broadcasted_iota(label.dtype, x.shape, x.ndim - 1) == label


def _at(x: jax.Array, label: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, label, axis=-1, mode="clip")


def _from_best(solve: Callable[..., _Pair]) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """A loss from a function that also gives the best output. Less the label, that is the slope."""
    loss = jax.custom_jvp(lambda x, label: solve(x, label)[0])

    @loss.defjvp
    def push_forward(primals: tuple, tangents: tuple) -> _Pair:
        value, best = solve(*primals)
        return value, jnp.sum((best - _is_label(*primals).astype(best.dtype)) * tangents[0], -1)

    return loss


def _worst_violation(margin: float, x: jax.Array, label: jax.Array) -> _Pair:
    # The margin comes last, as a large score would round it away.
    violations = jnp.where(_is_label(x, label), 0, (x - _at(x, label)) + margin)
    worst = reduce_max(violations, -1, forward_mode=True)
    wins = (violations == worst[..., None]).astype(x.dtype)
    return worst, wins / wins.sum(-1, keepdims=True)


def _sparsemax(x: jax.Array, label: jax.Array) -> _Pair:
    excess = simplex.excess(x, 1.0)
    best = simplex.positive_part(excess)
    error = best - _is_label(x, label).astype(x.dtype)
    return jnp.sum(error * error, -1) / 2 + jnp.maximum(-_at(excess, label)[..., 0], 0), best


@compiled()
def multiclass_hinge_loss(scores: ArrayLike, labels: ArrayLike) -> jax.Array:
    """How far the label's score is from leading all others by 1. Crammer and Singer, 2001."""
    return by_label(_from_best(functools.partial(_worst_violation, 1.0)), scores, labels)


@compiled()
def multiclass_perceptron_loss(scores: ArrayLike, labels: ArrayLike) -> jax.Array:
    """`max(scores) - scores[label]` along the last axis."""
    return by_label(_from_best(functools.partial(_worst_violation, 0.0)), scores, labels)


@compiled()
def multiclass_sparsemax_loss(scores: ArrayLike, labels: ArrayLike) -> jax.Array:
    """The loss whose gradient is `projection_simplex(scores) - one_hot(label)`, on the last axis.

    Martins and Astudillo, 2016, arXiv:1602.02068.
    """
    return by_label(_from_best(_sparsemax), scores, labels)


@compiled()
def _score(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.sum(times(y, x), -1)


def make_fenchel_young_loss(max_fun: Callable[..., ArrayLike]) -> Callable[..., jax.Array]:
    """Builds `loss(scores, targets) = max_fun(scores) - sum(scores * targets)`, on the last axis.

    Blondel et al., 2020, arXiv:1901.02324. `max_fun` maps one vector to a number, and gets any
    further arguments of the loss.

    >>> loss = mylib.losses.make_fenchel_young_loss(jax.nn.logsumexp)
    >>> loss(jnp.zeros(2), jnp.array([1.0, 0.0])).round(3)
    Array(0.693, dtype=float32)
    """

    def loss(scores: ArrayLike, targets: ArrayLike, *args: Any, **kwargs: Any) -> jax.Array:
        (x, y), _, restore = vectors(-1, scores=scores, targets=targets)
        best = jnp.vectorize(lambda row: max_fun(row, *args, **kwargs), signature="(n)->()")(x)
        return restore(best - _score(x, y))

    return loss
