"""How plain functions of arrays take their arguments: lists, half precision, and checks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from mylib._core import dtypes

_Function = TypeVar("_Function", bound=Callable[..., Any])
Restore = Callable[[jax.Array], jax.Array]


def compiled(*static: str, **required: Callable[..., None]) -> Callable[[_Function], _Function]:
    """As `jax.jit`, for a function that takes lists as arrays.

    `static` names the static arguments. Each keyword gives the check, from `checks`, of an argument
    that may be traced, which has to run before `jit` hides its value.
    """

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        jitted = jax.jit(function, static_argnames=static, inline=True)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            for name, value in given.items():
                if isinstance(value, list | tuple):
                    given[name] = tuple(value) if name in static else jnp.asarray(value)
                if name in required and value is not None:
                    required[name](**{name: given[name]})
            is_hashable = not any(hasattr(given.get(name), "shape") for name in static)
            return (jitted if is_hashable else function)(**given)

        return cast(_Function, call)

    return decorate


def floats(**values: Any) -> tuple[list[jax.Array], Restore]:
    """Real arrays in one dtype, float32 or better, and a function that takes a result back.

    It goes back to the promoted dtype of those that are floats, not counting Python numbers.
    """
    arrays = [jnp.asarray(value) for value in values.values()]
    for name, array in zip(values, arrays, strict=True):
        if jnp.iscomplexobj(array):
            raise ValueError(f"{name} must be real, but it is {array.dtype}. Pass its real part.")
    inexact = [array for array in arrays if dtypes.is_inexact(array)]
    deciding = [array.dtype for array in inexact if not array.weak_type]
    dtype = dtypes.wide(*(deciding or [array.dtype for array in inexact]))
    result = functools.reduce(dtypes.promoted, deciding) if deciding else dtype
    return [dtypes.cast(x, dtype) for x in arrays], functools.partial(dtypes.cast, dtype=result)


def nonzero(x: jax.Array) -> jax.Array:
    """`x` with 1 in place of 0, as the divisor of something that is 0 there too."""
    return jnp.where(x == 0, 1, x)


def reciprocal(x: jax.Array) -> jax.Array:
    """`1 / nonzero(x)`. The derivative of a plain division would square `x`, out of range."""
    x = nonzero(x)
    fixed = jax.lax.stop_gradient(x)
    return (1 / fixed) / (1 + (x - fixed) / fixed)


def like(original: Any, value: jax.Array) -> jax.Array:
    """A result in the dtype of the input that it came from, unless that would change its kind."""
    is_same_kind = jnp.iscomplexobj(original) == jnp.iscomplexobj(value)
    return value.astype(original.dtype) if dtypes.is_inexact(original) and is_same_kind else value
