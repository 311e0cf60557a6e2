"""The p-norms of an array's rows, with no overflow or underflow on the way."""

import functools

import jax
import jax.numpy as jnp

from mylib._core.arrays import nonzero
from mylib._core.moments import abs_square


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _length(x: jax.Array, axes: tuple[int, ...], p: float | None, offset: float) -> jax.Array:
    limits = jnp.finfo(x.dtype)

    def total(x: jax.Array) -> jax.Array:
        return jnp.sum(abs_square(x) if p is None else jnp.abs(x) ** p, axes, keepdims=True)

    def root(y: jax.Array) -> jax.Array:
        return jnp.sqrt(y) if p is None else y ** (1 / p)

    def rescaled() -> jax.Array:
        floor = root(jnp.asarray(offset, limits.dtype))
        peak = jnp.maximum(jnp.max(jnp.abs(x), axes, keepdims=True, initial=0), floor)
        peak = jnp.clip(peak, limits.tiny, 1 / limits.tiny)
        rest = (floor / peak) ** (2 if p is None else p)
        # If either were a constant, XLA would square it before dividing.
        entries, unit = jax.lax.optimization_barrier((x, peak.astype(x.dtype)))
        return peak * root(total(entries / unit) + rest)

    def rescaled_on_demand() -> jax.Array:
        plain = total(x) + offset
        in_range = (plain > limits.tiny / limits.eps**2) & (plain <= limits.max)
        return jax.lax.cond(in_range.all(), lambda: root(plain), rescaled)

    # A branch is free on a CPU, and would stall an accelerator.
    return jax.lax.platform_dependent(cpu=rescaled_on_demand, default=rescaled)


@_length.defjvp
def _length_jvp(axes: tuple[int, ...], primals: tuple, tangents: tuple) -> tuple:
    (x, p, offset), (dx, _, d_offset) = primals, tangents
    out = _length(x, axes, p, offset)
    unit = jnp.conj(x) / nonzero(out).astype(x.dtype)
    if p is None:
        slope, offset_slope = unit, 0.5 / nonzero(out)
    else:
        slope = jnp.sign(unit) * (nonzero(jnp.abs(unit)) ** (p - 1)).astype(x.dtype)
        offset_slope = jnp.where(offset == 0, 1, out) ** (1 - p) / p
    return out, jnp.sum((slope * dx).real, axes, keepdims=True) + offset_slope * d_offset


def length(x: jax.Array, axes: tuple[int, ...], p: float = 2, offset: float = 0.0) -> jax.Array:
    """`(sum(|x|**p) + offset)**(1 / p)` over `axes`, which are kept. At 0 its derivative is 0."""
    is_euclidean = isinstance(p, int | float) and p == 2
    return _length(x, axes, None if is_euclidean else p * 1.0, offset * 1.0)
