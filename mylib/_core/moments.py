"""Running averages and sums, and their square roots.

The square of a float32 gradient above 2e19 does not fit in float32, though its root, which is all
that an optimizer wants, does. A sum of squares has no use for its sign bit, so here a negative
value `v` stands for `-v / tiny`, where `tiny` is the dtype's smallest normal number. Every value
that fits is stored as itself. Read such a sum only through `root`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mylib._core.compiler import opaque


class Decay(NamedTuple):
    """The scalars of an average that decays by `b`, at step `t`, counted from 1."""

    weight: jax.Array  # 1 - b
    root_weight: jax.Array
    debias: jax.Array  # 1 / (1 - b**t)
    root_debias: jax.Array
    next_debias: jax.Array  # 1 / (1 - b**(t + 1))


def decay_at(weight: jax.Array, step: jax.Array | None) -> Decay:
    """Works from `1 - b`, since `b` rounded to float32 has lost most digits of that.

    Without a step there is no bias correction.
    """
    if step is None:
        debias = next_debias = jnp.ones_like(weight)
    else:
        log_decay = jnp.log1p(-jnp.minimum(weight, 1 - float(jnp.finfo(weight.dtype).epsneg)))
        t = step.astype(weight.dtype)
        debias, next_debias = -1 / jnp.expm1(t * log_decay), -1 / jnp.expm1((t + 1) * log_decay)
    return Decay(weight, jnp.sqrt(weight), debias, jnp.sqrt(debias), next_debias)


def abs_square(x: jax.Array) -> jax.Array:
    """The squared modulus, which is real."""
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def square_of_scaled(x: jax.Array, scale: float) -> jax.Array:
    """`|x * scale|**2`, in that order."""
    return abs_square(x * opaque(scale, x.dtype))


def ema(average: jax.Array, x: jax.Array, decay: Decay) -> jax.Array:
    """`b * average + (1 - b) * x`."""
    return (average - decay.weight * average) + decay.weight * x


def ema_of_square(squares: jax.Array, x: jax.Array, decay: Decay) -> jax.Array:
    """`b * squares + (1 - b) * |x|**2`."""
    # An infinity, as in a checkpoint from a run that overflowed, would make the difference NaN.
    largest = jnp.finfo(squares.dtype).max
    squares = jax.lax.clamp(-largest, squares, largest)
    return add_square(squares - decay.weight * squares, decay.root_weight * x)


def add_square(squares: jax.Array, x: jax.Array) -> jax.Array:
    """`squares + |x|**2`."""
    tiny = _tiny(squares)
    is_huge = squares < 0
    plain = jax.lax.select(is_huge, squares * (-1 / tiny), squares) + abs_square(x)
    huge = jax.lax.select(is_huge, squares, squares * -tiny) - square_of_scaled(x, tiny**0.5)
    return jax.lax.select(jax.lax.is_finite(plain), plain, huge)


def subtract_square(squares: jax.Array, x: jax.Array) -> jax.Array:
    """`squares - |x|**2`, or 0 where rounding would take it below that."""
    plain = jnp.maximum(squares - abs_square(x), 0)
    huge = jnp.minimum(squares + square_of_scaled(x, _tiny(squares) ** 0.5), 0)
    return jax.lax.select(squares < 0, huge, plain)


def add_constant(squares: jax.Array, constant: jax.Array) -> jax.Array:
    """`squares + constant`, for a constant that is too small to cause an overflow."""
    return jax.lax.select(squares < 0, squares, squares + constant)


def magnify(squares: jax.Array, factor: jax.Array) -> jax.Array:
    """`squares * factor`, for a factor of 1 or more."""
    plain = squares * factor
    return jax.lax.select(plain == jnp.inf, squares * (factor * -_tiny(squares)), plain)


def larger(first: jax.Array, second: jax.Array) -> jax.Array:
    """The larger of two sums of squares."""
    low, high = jnp.minimum(first, second), jnp.maximum(first, second)
    return jax.lax.select(low < 0, low, high)


def smaller(first: jax.Array, second: jax.Array) -> jax.Array:
    """The smaller of two sums of squares."""
    low, high = jnp.minimum(first, second), jnp.maximum(first, second)
    return jax.lax.select(low < 0, high, low)


def compare_square(squares: jax.Array, x: jax.Array) -> jax.Array:
    """A number with the sign of `squares - |x|**2`."""
    huge = -squares - square_of_scaled(x, _tiny(squares) ** 0.5)
    return jax.lax.select(squares < 0, huge, squares - abs_square(x))


def root(squares: jax.Array, offset: jax.Array | None = None) -> jax.Array:
    """`sqrt(squares + offset)`.

    It is never below `sqrt(tiny)`, so dividing by it is safe and its derivative is finite.
    """
    tiny = _tiny(squares)
    is_huge = squares < 0
    if offset is None:
        value = jnp.sqrt(jnp.abs(squares) + tiny)
    else:
        value = jnp.sqrt(jax.lax.select(is_huge, -squares, squares + (offset + tiny)))
    return jax.lax.select(is_huge, value * tiny**-0.5, value)


def debiased_root(squares: jax.Array, decay: Decay, offset: jax.Array | None = None) -> jax.Array:
    """`sqrt(squares / (1 - b**t) + offset)`. The root comes first, as the quotient may overflow."""
    return root(squares, None if offset is None else offset / decay.debias) * decay.root_debias


def _tiny(x: jax.Array) -> float:
    return float(jnp.finfo(x.dtype).tiny)
