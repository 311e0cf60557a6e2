"""8-bit codes for float32 values, each of which counts steps down from the top of its block.

The steps are those of a float with 4 mantissa bits near the top, and with 2 further down. All lie
on one fixed grid, so a value keeps its worth when its block's scale changes. The arithmetic is on
the bit patterns, whose order is that of the magnitudes. `docs/low_memory.md` gives the format.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mylib.low_precision import _blocks
from mylib.low_precision._noise import bits_like

# The low bits of a float32 that the fine steps and the coarse steps leave out.
_FINE, _COARSE = 19, 21
_SIGN = np.uint32(1 << 31)
_QUIET_NAN = np.uint32(0x7FC00000)
# Added to a square that is stored negative, this gives the bits it would have with no overflow.
_OVERFLOWED = np.uint32((126 << 23) + (1 << 31))


class _Format(NamedTuple):
    fine_codes: int
    last: int

    @property
    def offset(self) -> np.uint32:
        """How far the coarse steps are shifted to meet the fine ones."""
        return np.uint32(self.fine_codes * ((1 << _COARSE) - (1 << _FINE)))


# Means reach 20 octaves down, and their last code is 0. Squares reach 40, and never round to 0.
_FORMATS = {np.dtype(np.int8): _Format(64, 127), np.dtype(np.uint8): _Format(128, 255)}


def encode(x: jax.Array, dtype: np.dtype, seed: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Codes (int8 for means, uint8 for squares) and a uint16 scale for each block.

    With a seed the rounding is unbiased, so that changes smaller than a step add up.
    """
    form = _FORMATS[np.dtype(dtype)]
    bits = _blocks.cut(jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32))
    size = bits & ~_SIGN
    if dtype == np.uint8:
        size = jnp.where((bits > _SIGN) & (size < _QUIET_NAN), bits + _OVERFLOWED, size)
        size = jnp.where(bits & ~_SIGN >= _QUIET_NAN, _QUIET_NAN + (126 << 23), size)
    else:
        size = jnp.minimum(size, _QUIET_NAN)
    scale = (size.max(_blocks.inner_axes(bits), keepdims=True) + (1 << _COARSE) - 1) >> _COARSE
    below = (scale << _COARSE) - size
    steps = jnp.minimum(below, (below >> 2) + (form.offset >> 2))
    noise = 1 << (_FINE - 1) if seed is None else _blocks.cut(bits_like(x, seed)) >> (32 - _FINE)
    codes = jnp.minimum((steps + noise) >> _FINE, form.last)
    if dtype == np.int8:
        codes = jnp.where(size == 0, form.last, codes | (bits >> 31 << 7))
    codes = jax.lax.bitcast_convert_type(codes.astype(jnp.uint8), dtype)
    return _blocks.join(codes, x.shape), scale.astype(jnp.uint16).squeeze(_blocks.inner_axes(bits))


def decode(codes: jax.Array, scales: jax.Array) -> jax.Array:
    """The float32 values."""
    form = _FORMATS[codes.dtype]
    raw = _blocks.cut(jax.lax.bitcast_convert_type(codes, jnp.uint8)).astype(jnp.uint32)
    top = jnp.expand_dims(scales, _blocks.inner_axes(raw)).astype(jnp.uint32) << _COARSE
    steps = raw & form.last
    below = jnp.maximum((steps << _FINE) + form.offset, steps << _COARSE) - form.offset
    size = top - jnp.minimum(below, top)
    if codes.dtype == np.int8:
        bits = jnp.where(steps == form.last, 0, size) | (raw >> 7 << 31)
    else:
        bits = jnp.where(size >= 255 << 23, size - _OVERFLOWED, size)
    return _blocks.join(jax.lax.bitcast_convert_type(bits, jnp.float32), codes.shape)
