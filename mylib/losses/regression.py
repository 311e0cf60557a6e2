"""Losses of the error `predictions - targets`, entry by entry. Without targets, they are 0."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mylib._core import checks
from mylib._core.arrays import Restore, compiled
from mylib._core.types import Scalar
from mylib.losses._operands import entrywise, mismatch


def _error(
    predictions: ArrayLike, targets: ArrayLike | None, *, broadcast: bool
) -> tuple[jax.Array, Restore]:
    given = dict(predictions=predictions, targets=0.0 if targets is None else targets)
    if not (broadcast or targets is None or jnp.shape(predictions) == jnp.shape(targets)):
        raise mismatch(given, "Give them one shape.")
    (x, y), restore = entrywise(**given)
    return x - y, restore


@compiled()
def squared_error(predictions: ArrayLike, targets: ArrayLike | None = None) -> jax.Array:
    """`(predictions - targets)**2`, for two arrays of one shape."""
    error, restore = _error(predictions, targets, broadcast=False)
    return restore(error**2)


@compiled()
def l2_loss(predictions: ArrayLike, targets: ArrayLike | None = None) -> jax.Array:
    """`(predictions - targets)**2 / 2`, for two arrays of one shape."""
    error, restore = _error(predictions, targets, broadcast=False)
    return restore(error**2 / 2)


@compiled(delta=checks.non_negative)
def huber_loss(
    predictions: ArrayLike, targets: ArrayLike | None = None, *, delta: Scalar = 1.0
) -> jax.Array:
    """`error**2 / 2` up to an error of `delta`, and a straight line beyond. Huber, 1964.

    >>> mylib.huber_loss(jnp.array([0.5, 3.0]))
    Array([0.125, 2.5  ], dtype=float32)
    """
    error, restore = _error(predictions, targets, broadcast=True)
    slope = jnp.where(error > delta, delta, jnp.where(error < -delta, -delta, error))
    return restore(slope * (error - slope / 2))


@jax.custom_jvp
def _log_cosh(x: jax.Array) -> jax.Array:
    # cosh is both 1 / sqrt(1 - tanh**2) and exp(x) / (1 + tanh). Each cancels at one end.
    size = jnp.abs(x)
    tanh, is_small = jnp.tanh(size), size < 1
    logarithm = jnp.log1p(jnp.where(is_small, -tanh * tanh, tanh))
    return jnp.where(is_small, logarithm / -2, size - logarithm)


_log_cosh.defjvps(lambda dx, out, x: jnp.tanh(x) * dx)


@compiled()
def log_cosh(predictions: ArrayLike, targets: ArrayLike | None = None) -> jax.Array:
    """`log(cosh(predictions - targets))`, accurate for errors of any size."""
    error, restore = _error(predictions, targets, broadcast=True)
    return restore(_log_cosh(error))
