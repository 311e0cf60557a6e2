"""Declarations of state: what a field starts as, how a rule gets it, and how it is stored."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mylib._core import dtypes
from mylib._core.types import Scalar


@dataclasses.dataclass(frozen=True)
class Slot:
    """A field of the state that holds an array for each parameter."""

    fill: Scalar
    dtype: DTypeLike | None
    is_real: bool

    def create(self, param: Any) -> jax.Array | None:
        if not dtypes.is_numeric(param):
            return None
        if not dtypes.is_inexact(param):
            return jnp.zeros_like(param)
        natural = dtypes.wide(jnp.result_type(param))
        dtype = natural if self.dtype is None else jax.dtypes.canonicalize_dtype(self.dtype)
        if self.is_real:
            dtype = dtypes.real(dtype)
        elif natural.kind == "c":
            dtype = dtypes.wide(dtype, np.complex64)
        if isinstance(self.fill, jax.Array):
            # `full_like` may hand back the very array that it was given.
            return jnp.zeros_like(param, dtype) + self.fill.astype(dtype)
        return jnp.full_like(param, self.fill, dtype)


def zeros(dtype: DTypeLike | None = None) -> Slot:
    """State like the parameter, from zero, in `dtype` or else in float32 or better."""
    return Slot(0.0, dtype, is_real=False)


def squares(initial: Scalar = 0.0) -> Slot:
    """A sum or average of squared moduli, in the form that `_core.moments` describes."""
    return Slot(initial, None, is_real=True)


@dataclasses.dataclass(frozen=True)
class KeySlot:
    """A field that holds a PRNG key as raw data, which every checkpoint format can store."""

    key: jax.Array

    def create(self) -> jax.Array:
        return jnp.array(jax.random.key_data(self.key), copy=True)


def random_key(key: int | jax.Array) -> KeySlot:
    """State from a seed or a key. The rule finds a fresh key in this field at each step."""
    if dtypes.is_array(key) and not dtypes.is_inexact(key):
        if _is_typed(key):
            if jnp.ndim(key) == 0:
                return KeySlot(jnp.asarray(key))
        elif jnp.ndim(key) == 0:
            return KeySlot(jax.random.key(key))
        elif jnp.ndim(key) == 1 and jnp.result_type(key) == np.uint32:
            return KeySlot(jax.random.wrap_key_data(jnp.asarray(key)))
    raise ValueError(f"key must be an integer or a single PRNG key, but it is {key!r}.")


def advance_key(stored: jax.Array, impl: Any) -> tuple[jax.Array, jax.Array]:
    """Returns what to store next, typed or raw as it was, and a key for this step."""
    if _is_typed(stored):
        kept, fresh = jax.random.split(stored)
        return kept, fresh
    kept, fresh = jax.random.split(jax.random.wrap_key_data(stored, impl=impl))
    return jax.random.key_data(kept), fresh


def advance_count(count: jax.Array) -> jax.Array:
    """Adds one, and stays at the largest value where it would wrap around."""
    limits = jnp.finfo if dtypes.is_inexact(count) else jnp.iinfo
    return jnp.minimum(count, limits(count.dtype).max - 1) + 1


def _is_typed(key: Any) -> bool:
    return isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
