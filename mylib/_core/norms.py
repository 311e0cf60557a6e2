"""The Euclidean norm of a list of arrays, with no overflow or underflow on the way."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from mylib._core import dtypes
from mylib._core.moments import abs_square

_Scaled: TypeAlias = tuple[jax.Array, jax.Array]
_Result = TypeVar("_Result")

# Up to this size, copying a leaf costs less than compiling and launching a reduction for it.
_SMALL_LEAF = 2**14


def norm(leaves: Sequence[jax.Array]) -> jax.Array:
    """The norm of all the leaves' entries, in float32 or better. Its derivative at 0 is 0."""
    scaled, scale = scaled_norm(leaves)
    return scaled / scale


def scaled_norm(leaves: Sequence[jax.Array]) -> _Scaled:
    """Returns `norm * scale` and `scale`, a power of two that is 1 unless the norm is huge."""
    dtype = dtypes.wide(*(leaf.dtype for leaf in leaves))
    leaves = [dtypes.cast(leaf, dtype) for leaf in leaves]
    return _scaled_norm(leaves) if leaves else (jnp.zeros((), dtype), jnp.ones((), dtype))


def with_rescue(
    is_fine: jax.Array, plain: _Result, rescued: Callable[[], _Result], size: int
) -> _Result:
    """`rescued()`, a pass over `size` entries, which a CPU skips if `plain` is fine as it is."""
    if size <= _SMALL_LEAF:
        return rescued()
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.cond(is_fine, lambda: plain, rescued), default=rescued
    )


@jax.custom_jvp
def _scaled_norm(leaves: list[jax.Array]) -> _Scaled:
    return jax.lax.platform_dependent(_join_small(leaves), cpu=_on_cpu, default=_on_accelerator)


@_scaled_norm.defjvp
def _scaled_norm_jvp(
    primals: tuple[list[jax.Array]], tangents: tuple[list[jax.Array]]
) -> tuple[_Scaled, _Scaled]:
    scaled, scale = _scaled_norm(primals[0])
    divisor = jnp.where(scaled == 0, 1, scaled)
    slopes = [
        jnp.sum((jnp.conj(x * scale.astype(x.dtype) / divisor.astype(x.dtype)) * dx).real)
        for x, dx in zip(primals[0], tangents[0], strict=True)
    ]
    return (scaled, scale), (jnp.stack(slopes).sum() * scale, jnp.zeros_like(scale))


def _join_small(leaves: list[jax.Array]) -> list[jax.Array]:
    small: list[jax.Array] = []
    rest: list[jax.Array] = []
    for leaf in leaves:
        # Joining sharded leaves would gather them.
        joinable = leaf.size <= _SMALL_LEAF and jax.typeof(leaf).sharding.mesh.empty
        (small if joinable else rest).append(leaf)
    if len(small) < 2:
        return leaves
    return [*rest, jnp.concatenate([jax.lax.reshape(leaf, (leaf.size,)) for leaf in small])]


def _on_cpu(leaves: list[jax.Array]) -> _Scaled:
    """A pass over memory is dear and a branch is free, so a second pass is made only on demand."""
    totals = [_sum_of_squares(leaf) for leaf in leaves]

    def rescued() -> _Scaled:
        return _combine(list(map(_by_second_pass, leaves, totals)))

    if sum(leaf.size for leaf in leaves) <= _SMALL_LEAF:
        return rescued()
    total = jnp.stack(totals).sum()
    in_range = _best_scale(total) == 1
    return jax.lax.cond(in_range, lambda: (jnp.sqrt(total), jnp.ones_like(total)), rescued)


def _on_accelerator(leaves: list[jax.Array]) -> _Scaled:
    """A branch would wait for the host, while several sums cost no more than one."""
    return _combine([_in_one_pass(leaf) for leaf in leaves])


@jax.jit
def _by_second_pass(leaf: jax.Array, total: jax.Array) -> _Scaled:
    scale = _best_scale(total)
    return _root(_sum_of_scaled_squares(leaf, scale), scale)


@jax.jit
def _in_one_pass(leaf: jax.Array) -> _Scaled:
    total, factor = _sum_of_squares(leaf), range_factor(leaf)
    shrunk, grown = (_sum_of_scaled_squares(leaf, scale) for scale in (1 / factor, factor))
    scale = _best_scale(total)
    return _root(jnp.where(scale < 1, shrunk, jnp.where(scale > 1, grown, total)), scale)


def _combine(parts: list[_Scaled]) -> _Scaled:
    if len(parts) == 1:
        return parts[0]
    values, scales = (jnp.stack(column) for column in zip(*parts, strict=True))
    common = scales.min()
    scaled, scale = _in_one_pass(values * (common / scales))
    return scaled, scale * common


@jax.jit
def _sum_of_squares(leaf: jax.Array) -> jax.Array:
    return jnp.sum(abs_square(leaf))


def _sum_of_scaled_squares(leaf: jax.Array, scale: jax.Array | float) -> jax.Array:
    if jnp.iscomplexobj(leaf):
        return _sum_of_scaled_squares(leaf.real, scale) + _sum_of_scaled_squares(leaf.imag, scale)
    # If either factor is a constant, XLA squares each on its own, unless the two copies differ.
    scaled = leaf * scale
    return jnp.sum(scaled * jnp.minimum(scaled, jnp.finfo(leaf.dtype).max))


def range_factor(x: jax.Array) -> float:
    """A power of two that, or whose inverse, brings any sum of squares into range."""
    return 2.0 ** int(0.7 * jnp.finfo(x.dtype).maxexp)


def _best_scale(total: jax.Array) -> jax.Array:
    """What to multiply a leaf by, given its plain sum of squares."""
    one, factor = jnp.ones_like(total), range_factor(total)
    may_have_underflowed = total < 2.0 ** int(-0.55 * jnp.finfo(total.dtype).maxexp)
    return jnp.where(jnp.isinf(total), 1 / factor, jnp.where(may_have_underflowed, factor, one))


def _root(total: jax.Array, scale: jax.Array) -> _Scaled:
    """Undoes a scale above 1, since a small norm fits even where its square does not."""
    return jnp.sqrt(total) / jnp.maximum(scale, 1), jnp.minimum(scale, 1)
