"""Schedules that follow one formula."""

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from mylib._core import checks
from mylib._core.types import Scalar, Schedule
from mylib.schedules._common import (
    as_step,
    blend,
    cosine_weights,
    floats,
    progress,
    steps,
    unless_one,
)


def constant_schedule(value: Scalar) -> Schedule:
    """The same value at every step."""
    checks.finite(value=value)
    return Partial(_constant, value)


def _constant(value: Scalar, count: ArrayLike) -> Scalar:
    return value


@jax.jit
def _polynomial(
    start: Scalar, end: Scalar, power: Scalar | None, begin: int, length: int, count: ArrayLike
) -> jax.Array:
    done, left = progress(count, jnp.maximum(begin, 0), jnp.where(length > 0, length, 1))
    # With no transition it holds its start, unless that would keep a warm-up at 0 for ever.
    first, last = floats(start, end)
    held = jnp.where((first == 0) & (as_step(count) >= begin), last, first)
    return jnp.where(length > 0, blend(start, end, left, done, power), held)


def polynomial_schedule(
    init_value: Scalar,
    end_value: Scalar,
    power: Scalar,
    transition_steps: int,
    transition_begin: int = 0,
) -> Schedule:
    """`end_value + (init_value - end_value) * (1 - x)**power`, as `x` goes from 0 to 1.

    `x` leaves 0 at step `transition_begin` and takes `transition_steps` to reach 1. If
    `transition_steps` is 0 or less, there is no transition and the value stays `init_value`,
    except that a warm-up from 0 goes straight to `end_value`.
    """
    checks.finite(init_value=init_value, end_value=end_value)
    checks.finite(transition_steps=transition_steps, transition_begin=transition_begin)
    checks.non_negative(power=power)
    span = steps(transition_begin), steps(transition_steps)
    return Partial(_polynomial, init_value, end_value, unless_one(power), *span)


def linear_schedule(
    init_value: Scalar, end_value: Scalar, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """A straight line from `init_value` to `end_value`: `polynomial_schedule` with power 1.

    >>> mylib.linear_schedule(1.0, 0.0, transition_steps=4)(jnp.arange(6)).round(4)
    Array([1.  , 0.75, 0.5 , 0.25, 0.  , 0.  ], dtype=float32)
    """
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


@jax.jit
def _cosine(
    start: Scalar, end: Scalar, power: Scalar | None, length: int, count: ArrayLike
) -> jax.Array:
    return blend(start, end, *cosine_weights(*progress(count, 0, length)), power)


def cosine_between(start: Scalar, end: Scalar, length: int, exponent: Scalar) -> Schedule:
    """Half a cosine wave from `start` to `end`."""
    checks.non_negative(exponent=exponent)
    return Partial(_cosine, start, end, unless_one(exponent), steps(length))


def cosine_decay_schedule(
    init_value: Scalar, decay_steps: int, alpha: Scalar = 0.0, exponent: Scalar = 1.0
) -> Schedule:
    """`init_value * (alpha + (1 - alpha) * c**exponent)`, where `c = (1 + cos(pi * x)) / 2`.

    `x` goes from 0 to 1 over `decay_steps`. Loshchilov and Hutter, 2016, arXiv:1608.03983.
    """
    checks.finite(init_value=init_value, alpha=alpha)
    checks.positive(decay_steps=decay_steps)
    return cosine_between(init_value, alpha * init_value, decay_steps, exponent)


@jax.jit
def _exponential(
    start: Scalar,
    end: Scalar | None,
    rate: Scalar,
    begin: int,
    length: int,
    staircase: bool,
    count: ArrayLike,
) -> jax.Array:
    is_on = (length > 0) & (rate != 0)
    elapsed = jnp.maximum(as_step(count) - jnp.maximum(begin, 0), 0)
    whole, part = jnp.divmod(elapsed, jnp.where(is_on, length, 1))
    first, base, periods, fraction = floats(start, rate, whole, part)
    periods += jnp.where(staircase, 0, fraction / floats(jnp.where(is_on, length, 1))[0])
    value = first * jnp.where(is_on, base, 1) ** periods
    if end is not None:
        value = jnp.where(base < 1, jnp.maximum(value, end), jnp.minimum(value, end))
    return jnp.where(is_on, value, first)


def exponential_decay(
    init_value: Scalar,
    transition_steps: int,
    decay_rate: Scalar,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: Scalar | None = None,
) -> Schedule:
    """`init_value * decay_rate**x`, where `x = (step - transition_begin) / transition_steps`.

    With `staircase`, `x` is rounded down. The value stops at `end_value`, if there is one. If
    `transition_steps` is 0 or less, or `decay_rate` is 0, the value stays `init_value`.
    """
    checks.finite(init_value=init_value, end_value=0 if end_value is None else end_value)
    checks.finite(transition_steps=transition_steps, transition_begin=transition_begin)
    checks.non_negative(decay_rate=decay_rate)
    span = steps(transition_begin), steps(transition_steps)
    return Partial(_exponential, init_value, end_value, decay_rate, *span, bool(staircase))
