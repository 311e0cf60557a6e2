"""Running averages of trees, for writing a transformation by hand.

Results have the promoted dtype of update and moment, and are rounded to it once. A None update
gives None. Second moments here are plain numbers, never the negative ones of mylib's own states.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mylib._core import checks, dtypes
from mylib._core.arrays import like
from mylib._core.moments import decay_at
from mylib._core.types import Scalar, Tree
from mylib.tree.arithmetic import map_numbers, rounded_once


def update_moment(updates: Tree, moments: Tree, decay: Scalar, order: float) -> Tree:
    """`decay * moments + (1 - decay) * updates**order`."""

    def average(b: Any, x: Any, moment: Any) -> Any:
        return b * moment + _weighted_power(1 - b, x, order)

    return map_numbers(functools.partial(rounded_once, average, decay), updates, moments)


def update_moment_per_elem_norm(updates: Tree, moments: Tree, decay: Scalar, order: float) -> Tree:
    """`decay * moments + (1 - decay) * abs(updates)**order`."""

    def average(b: Any, x: Any, moment: Any) -> Any:
        if isinstance(order, int) and order == 2:  # `abs` has no second derivative at 0.
            return b * moment + (((1 - b) * x) * jnp.conj(x)).real
        return b * moment + _weighted_power(1 - b, jnp.abs(x), order)

    return map_numbers(functools.partial(rounded_once, average, decay), updates, moments)


def update_infinity_moment(updates: Tree, moments: Tree, decay: Scalar, eps: Scalar) -> Tree:
    """`maximum(decay * moments, abs(updates) + eps)`, as in AdaMax."""

    def peak(b: Any, offset: Any, x: Any, moment: Any) -> Any:
        return jnp.maximum(b * moment, jnp.abs(x) + offset)

    return map_numbers(functools.partial(rounded_once, peak, decay, eps), updates, moments)


def bias_correction(moment: Tree, decay: Scalar, count: ArrayLike) -> Tree:
    """`moment / (1 - decay**count)`, which undoes the pull of an average's start at zero.

    >>> mylib.bias_correction(jnp.array(1e-5), 0.99999, 1).round(5)
    Array(1., dtype=float32)
    """
    checks.fraction(decay=decay)
    return _debiased(moment, 1 - decay, count)


@functools.partial(jax.jit, inline=True)
def _debiased(moment: Tree, weight: jax.Array, count: jax.Array) -> Tree:
    factor = decay_at(dtypes.widen(weight), count).debias

    def debias(leaf: jax.Array) -> jax.Array:
        wide = dtypes.widen(leaf)
        return like(leaf, wide * factor.astype(wide.dtype))

    return map_numbers(debias, moment)


def _weighted_power(weight: Any, x: Any, order: float) -> Any:
    """`weight * x**order`. The weight goes in first: the product may fit, and `x**2` not."""
    if isinstance(order, int) and order > 1:
        return (weight * x) * x ** (order - 1)
    return weight * x**order
