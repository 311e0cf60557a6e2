"""Running averages and sums, and their square roots.

The square of a float32 gradient above 2e19 does not fit in float32. So a rule that keeps squares
sees `saturated` gradients, in all of its moments alike, and their ratio keeps about its size.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Decay(NamedTuple):
    """The scalars of an average that decays by `b`, at step `t`, counted from 1."""

    weight: jax.Array  # 1 - b
    root_weight: jax.Array
    debias: jax.Array  # 1 / (1 - b**t)
    root_debias: jax.Array
    next_debias: jax.Array  # 1 / (1 - b**(t + 1))
    b: Any = None  # Known only if it is so far from 1 that rounding it does no harm.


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


def saturated(x: jax.Array, headroom: int = 4) -> jax.Array:
    """`x`, with a modulus `2**headroom` below that whose square overflows. Infinity becomes NaN."""
    if jnp.iscomplexobj(x):
        return x * saturation(jnp.abs(x), headroom)
    limit = np.asarray(largest_gradient(x.dtype, headroom), x.dtype)
    return jax.lax.clamp(-limit, x + 0 * x, limit)


def saturation(size: jax.Array, headroom: int = 4) -> jax.Array:
    """The factor that makes something of this size, such as a whole gradient, `saturated`."""
    # With the minimum last, since XLA turns `a / b / c` into `a / (b * c)`, which could overflow.
    return jnp.minimum(1, largest_gradient(size.dtype, headroom) / jnp.maximum(size, 1))


def largest_gradient(dtype: np.dtype, headroom: int = 4) -> float:
    """The modulus that `saturated` stops at."""
    return 2.0 ** (jnp.finfo(dtype).maxexp // 2 - headroom)


def ema(average: jax.Array, x: jax.Array, decay: Decay) -> jax.Array:
    """`b * average + (1 - b) * x`."""
    if decay.b is not None:
        return decay.b * average + decay.weight * x
    # In two parts, as a rounded `b` has lost digits of `1 - b`. `average - (1 - b) * average` would
    # stop falling where the product underflows, and a rule that normalises it would never rest.
    b = 1 - decay.weight
    return b * average + (((1 - b) - decay.weight) * average + decay.weight * x)


def ema_of_square(squares: jax.Array, x: jax.Array, decay: Decay) -> jax.Array:
    """`b * squares + (1 - b) * |x|**2`."""
    # An infinity, as in a checkpoint from a run that overflowed, would make the difference NaN.
    squares = jnp.minimum(squares, jnp.finfo(squares.dtype).max)
    return (squares - decay.weight * squares) + decay.weight * abs_square(x)


def add_square(squares: jax.Array, x: jax.Array) -> jax.Array:
    """`squares + |x|**2`, or the largest finite number if that is less."""
    return jnp.minimum(squares + abs_square(x), jnp.finfo(squares.dtype).max)


def root(squares: jax.Array, offset: jax.Array | None = None) -> jax.Array:
    """`sqrt(squares + offset)`.

    It is never below `sqrt(tiny)`, so dividing by it is safe and its derivative is finite.
    """
    tiny = float(jnp.finfo(squares.dtype).tiny)
    return jnp.sqrt(squares + (tiny if offset is None else offset + tiny))


def debiased_root(squares: jax.Array, decay: Decay, offset: jax.Array | None = None) -> jax.Array:
    """`sqrt(squares / (1 - b**t) + offset)`. The root comes first, as the quotient may overflow."""
    return root(squares, None if offset is None else offset / decay.debias) * decay.root_debias
