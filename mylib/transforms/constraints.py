"""Keeping updates, and the parameters that they lead to, within what is allowed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mylib._core.types import EmptyState, GradientTransformationExtraArgs, Tree
from mylib._engine import derived, leafwise


def _keep_params_nonnegative(
    grad: jax.Array, state: EmptyState, param: jax.Array
) -> tuple[jax.Array, dict]:
    bounded = jnp.maximum(grad.real, -param.real)
    return jax.lax.complex(bounded, grad.imag) if jnp.iscomplexobj(grad) else bounded, {}


def keep_params_nonnegative() -> GradientTransformationExtraArgs:
    """Where an update would leave a parameter below zero, takes the parameter to zero instead.

    It belongs last in a chain. Of a complex parameter, it bounds the real part.
    """
    return leafwise(_keep_params_nonnegative, needs_params=True)


class ZeroNansState(NamedTuple):
    """For each leaf, whether its last update held a NaN."""

    found_nan: Tree


def _zero_nans(grad: jax.Array, state: ZeroNansState, param: None) -> tuple[jax.Array, dict]:
    is_nan = jnp.isnan(grad)
    return jnp.where(is_nan, 0, grad), dict(found_nan=is_nan.any())


def zero_nans() -> GradientTransformationExtraArgs:
    """Replaces each NaN by zero. Infinities stay: `apply_if_finite` stops both."""
    slots = dict(found_nan=derived(lambda param: jnp.zeros((), bool)))
    return leafwise(_zero_nans, ZeroNansState, slots)
