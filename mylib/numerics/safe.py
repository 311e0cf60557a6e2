"""Small operations whose values or derivatives need care."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from mylib._core import dtypes
from mylib._core.arrays import compiled
from mylib._core.norms import length
from mylib._core.types import Scalar, Tree
from mylib.linalg import reduce_max


def safe_increment(count: ArrayLike) -> jax.Array:
    """`count + 1` in the same dtype, which stays at the largest value and never wraps around.

    >>> mylib.safe_increment(jnp.array([5, 127], jnp.int8))
    Array([  6, 127], dtype=int8)
    """
    count = jnp.asarray(count)
    if not any(jnp.issubdtype(count.dtype, kind) for kind in (jnp.integer, jnp.floating)):
        raise ValueError(f"count must be an integer or a real number, but it is {count.dtype}.")
    count = dtypes.cast(count, count.dtype)
    return jnp.maximum(count, count + 1)  # An integer that wraps around gets smaller.


@compiled("ord", "axis", "keepdims")
def safe_norm(
    x: ArrayLike,
    min_norm: Scalar,
    ord: float | str | None = None,
    axis: int | tuple[int, ...] | None = None,
    keepdims: bool = False,
) -> jax.Array:
    """`max(jnp.linalg.norm(x, ord, axis), min_norm)`, with a derivative of 0 at or below the floor.

    Powers of the entries neither overflow nor underflow on the way.
    """
    x = jnp.asarray(x)
    wide = dtypes.widen(x)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim, "axis")
    if ord is None or (ord == "fro" and len(axes) == 2):
        norm = length(wide, axes)
    elif len(axes) == 1 and ord == math.inf:
        norm = reduce_max(jnp.abs(wide), axes, keepdims=True, forward_mode=True)
    elif len(axes) == 1 and not isinstance(ord, str) and ord > 0:
        norm = length(wide, axes, ord)
    else:
        plain = functools.partial(jnp.linalg.norm, ord=ord, axis=axis, keepdims=True)
        is_zero = jnp.all(wide == 0, axes, keepdims=True)
        norm = jnp.where(is_zero, 0, plain(jnp.where(is_zero, 1, wide)))
    return _floored(norm if keepdims else norm.squeeze(axes), min_norm, x)


@compiled()
def safe_root_mean_squares(x: ArrayLike, min_rms: Scalar) -> jax.Array:
    """`max(sqrt(mean(|x|**2)), min_rms)`, with a derivative of 0 at or below the floor."""
    x = jnp.asarray(x)
    norm = length(dtypes.widen(x), tuple(range(x.ndim))).squeeze()
    return _floored(norm / math.sqrt(max(x.size, 1)), min_rms, x)


def _floored(norm: jax.Array, floor: Scalar, x: jax.Array) -> jax.Array:
    value = jnp.where(norm <= floor, floor, norm)
    return value.astype(dtypes.real(x.dtype)) if dtypes.is_inexact(x) else value


@jax.custom_jvp
def _scale_tangent(x: jax.Array, scale: Scalar) -> jax.Array:
    return x


@_scale_tangent.defjvp
def _scale_tangent_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (x, scale), (dx, _) = primals, tangents
    scaled = dtypes.widen(jnp.asarray(dx)) * jax.lax.stop_gradient(scale)
    return _scale_tangent(x, scale), scaled.astype(jnp.result_type(x))


def scale_gradient(inputs: Tree, scale: Scalar) -> Tree:
    """The inputs unchanged, but with every derivative through them multiplied by `scale`.

    >>> jax.grad(lambda x: mylib.scale_gradient(x, -0.5))(3.0).item()
    -0.5
    """
    return jax.tree.map(lambda x: _scale_tangent(x, scale) if dtypes.is_inexact(x) else x, inputs)
