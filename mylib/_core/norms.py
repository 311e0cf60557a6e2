"""Norms of arrays, whole or slice by slice, with no overflow or underflow on the way.

A sum of squares that leaves the dtype's range is taken again, of entries scaled by a power of two.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from mylib._core import dtypes
from mylib._core.arrays import nonzero
from mylib._core.rescue import SMALL
from mylib._core.types import Scalar

Axes: TypeAlias = tuple[int, ...]


class Scaled(NamedTuple):
    """A norm as `scaled / scale`. The scale is a power of two that is 1 unless the norm is huge."""

    scaled: jax.Array
    scale: jax.Array

    @property
    def value(self) -> jax.Array:
        return self.scaled / self.scale


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["x", "origin"], meta_fields=["axes"]
)
@dataclasses.dataclass(frozen=True)
class Term:
    """The entries of `x - origin` along `axes`, or along all. The difference is never stored."""

    x: jax.Array
    axes: Axes | None = None
    origin: jax.Array | None = None

    @property
    def entries(self) -> jax.Array:
        x = dtypes.widen(self.x)
        return x if self.origin is None else x - dtypes.widen(self.origin)

    def spread(self, per_slice: jax.Array) -> jax.Array:
        """One number for each slice, in a shape that broadcasts against the entries."""
        return per_slice if self.axes is None else jnp.expand_dims(per_slice, self.axes)


def norm(leaves: Sequence[jax.Array], axes: Axes | None = None) -> jax.Array:
    """The Euclidean norm of all the leaves' entries along `axes`, in float32 or better.

    Its derivative at 0 is 0.
    """
    return scaled_norm(leaves, axes).value


def scaled_norm(leaves: Sequence[jax.Array], axes: Axes | None = None) -> Scaled:
    """As `norm`, in a form that holds a norm beyond the dtype's range."""
    return scaled_norms([[Term(leaf, axes) for leaf in leaves]])[0]


def scaled_norms(groups: Sequence[Sequence[Term]], negligible: Scalar = 0.0) -> list[Scaled]:
    """The norm of each group, whose terms must leave the same shape once their axes are summed.

    Norms below `negligible` may lose their digits, which saves a pass where a slice is all zeros.
    """
    joined = [_join_small(list(group)) for group in groups]
    # Small groups share a loop. A large one has its own, so that its arrays can be freed sooner.
    small = [i for i, group in enumerate(joined) if sum(term.x.size for term in group) <= SMALL]
    results: dict[int, Scaled] = {}
    for batch in [small, *([i] for i in sorted(set(range(len(joined))) - set(small)))]:
        norms = _norms([joined[i] for i in batch], negligible * 1.0) if batch else []
        results.update(zip(batch, norms, strict=True))
    return [results[i] for i in range(len(joined))]


def length(
    x: jax.Array, axes: Axes, p: float = 2, offset: float = 0.0, origin: jax.Array | None = None
) -> jax.Array:
    """`(sum(|x - origin|**p) + offset)**(1 / p)` over `axes`, which are kept."""
    term = Term(x, axes, origin)
    is_plain = isinstance(offset, int | float) and offset == 0
    floor = jnp.asarray(offset ** (1 / p), dtypes.real(dtypes.wide(x.dtype)))
    if isinstance(p, int | float) and p == 2:
        value = scaled_norms([[term]], floor * 2.0**-30)[0].value
        return term.spread(value if is_plain else jnp.hypot(value, floor))
    sizes = jnp.abs(term.entries)
    peak = jnp.maximum(jnp.max(sizes, axes, keepdims=True, initial=0), floor)
    unit = jax.lax.stop_gradient(jnp.clip(peak, (tiny := jnp.finfo(peak.dtype).tiny), 1 / tiny))
    powers = jnp.where(sizes == 0, 0, nonzero(sizes / unit) ** p)
    total = jnp.sum(powers, axes, keepdims=True) + (0 if is_plain else (floor / unit) ** p)
    return jnp.where(total == 0, 0, unit * nonzero(total) ** (1 / p))


def _join_small(group: list[Term]) -> list[Term]:
    """One sum in place of many, which is faster. Joining sharded leaves would gather them."""
    is_small = [t.axes is None and t.x.size <= SMALL and _is_whole(t.x) for t in group]
    if sum(is_small) < 2:
        return group or [Term(jnp.zeros((), jnp.float32))]
    small = [term for term, flag in zip(group, is_small, strict=True) if flag]
    is_uniform = all(t.origin is None and t.x.dtype == small[0].x.dtype for t in small)
    arrays = [term.x if is_uniform else term.entries for term in small]
    dtype = functools.reduce(dtypes.promoted, (x.dtype for x in arrays))
    whole = jnp.concatenate([jax.lax.reshape(dtypes.cast(x, dtype), (x.size,)) for x in arrays])
    return [*(term for term, flag in zip(group, is_small, strict=True) if not flag), Term(whole)]


def _is_whole(leaf: jax.Array) -> bool:
    return jax.typeof(leaf).sharding.mesh.empty


@jax.custom_jvp
def _norms(groups: list[list[Term]], negligible: Scalar) -> list[Scaled]:
    return _compiled_norms(groups, negligible)


@jax.jit
def _compiled_norms(groups: list[list[Term]], negligible: Scalar) -> list[Scaled]:
    sums = jax.lax.platform_dependent(groups, negligible, cpu=_in_a_loop, default=_at_every_scale)
    return [_root(*pair) for pair in sums]


@_norms.defjvp
def _norms_jvp(primals: tuple, tangents: tuple) -> tuple[list[Scaled], list[Scaled]]:
    def slope(term: Term, change: Term, own: Scaled) -> jax.Array:
        x = term.entries
        scale, divisor = (term.spread(y).astype(x.dtype) for y in (own.scale, nonzero(own.scaled)))
        product = jnp.conj(x * scale / divisor) * change.entries
        return jnp.sum(product.real, term.axes).astype(own.scale.dtype)

    norms = _norms(*primals)
    slopes = [
        sum(slope(*pair, own) for pair in zip(group, changes, strict=True)) * own.scale
        for group, changes, own in zip(primals[0], tangents[0], norms, strict=True)
    ]
    return norms, [Scaled(x, jnp.zeros_like(x)) for x in slopes]


def _in_a_loop(groups: list[list[Term]], negligible: Scalar) -> list[tuple[jax.Array, jax.Array]]:
    """On a CPU a pass over memory is dear, so a second is made only on demand, by the same code."""

    def goes_on(carry: tuple) -> jax.Array:
        passes, totals = carry[0], [total for total, _ in carry[1]]
        # One kernel tests them all, unless joining them would gather them from a mesh.
        if all(_is_whole(total) and total.dtype == totals[0].dtype for total in totals):
            totals = [jnp.concatenate([jax.lax.reshape(x, (x.size,)) for x in totals])]
        in_range = jnp.array([(_best_scale(total, negligible) == 1).all() for total in totals])
        return (passes == 0) | ((passes == 1) & ~in_range.all())

    def one_pass(carry: tuple) -> tuple:
        pairs = zip(groups, carry[1], strict=True)
        return carry[0] + 1, [_next_sum(group, total, negligible) for group, (total, _) in pairs]

    ones = [jnp.ones_like(_best_of_three.eval_shape(group, negligible)[0]) for group in groups]
    return jax.lax.while_loop(goes_on, one_pass, (0, [(one, one) for one in ones]))[1]


@jax.jit
def _next_sum(group: list[Term], last: jax.Array, negligible: Scalar) -> tuple[jax.Array, ...]:
    scale = _best_scale(last, negligible)
    # Apart, or XLA would square a constant on its own, and store a scale that terms have in common.
    apart = [jax.lax.optimization_barrier((term, scale)) for term in group]
    return _total([_sum(term, own, jnp.square) for term, own in apart]), scale


def _at_every_scale(groups: list[list[Term]], negligible: Scalar) -> list[tuple[jax.Array, ...]]:
    """On an accelerator a loop would wait for the host, while three sums cost no more than one."""
    return [_best_of_three(group, negligible) for group in groups]


@jax.jit
def _best_of_three(group: list[Term], negligible: Scalar) -> tuple[jax.Array, ...]:
    total = _total([_sum(term, None, jnp.square) for term in group])
    scale, factor = _best_scale(total, negligible), _range_factor(total)
    shrunk, grown = (
        _total([_sum(term, jnp.full_like(total, x), _unmatched_square) for term in group])
        for x in (1 / factor, factor)
    )
    return jnp.where(scale < 1, shrunk, jnp.where(scale > 1, grown, total)), scale


def _unmatched_square(y: jax.Array) -> jax.Array:
    """If the two factors were the same, XLA would square a constant in them on its own."""
    return y * jnp.minimum(y, jnp.finfo(y.dtype).max)


@functools.partial(jax.jit, static_argnums=2)
def _sum(term: Term, scale: jax.Array | None, square: Callable[..., jax.Array]) -> jax.Array:
    """The sum of the squares of the entries times `scale`."""
    x = term.entries
    parts = [x.real, x.imag] if jnp.iscomplexobj(x) else [x]
    if scale is not None:
        parts = [dtypes.cast(part, scale.dtype) * term.spread(scale) for part in parts]
    return _total([jnp.sum(square(part), term.axes) for part in parts])


def _total(sums: list[jax.Array]) -> jax.Array:
    dtype = dtypes.wide(*(x.dtype for x in sums))
    return sums[0] if len(sums) == 1 else jnp.stack([dtypes.cast(x, dtype) for x in sums]).sum(0)


def _range_factor(x: jax.Array) -> float:
    """A power of two that, or whose inverse, brings any sum of squares into range."""
    return 2.0 ** int(0.7 * jnp.finfo(x.dtype).maxexp)


@jax.jit
def _best_scale(total: jax.Array, negligible: Scalar) -> jax.Array:
    """What to multiply the entries by, given their plain sum of squares."""
    factor, least = _range_factor(total), 2.0 ** int(-0.55 * jnp.finfo(total.dtype).maxexp)
    is_tiny = (total < least) & (negligible < least**0.5)
    return jnp.where(jnp.isinf(total), 1 / factor, jnp.where(is_tiny, factor, jnp.ones_like(total)))


@jax.jit
def _root(total: jax.Array, scale: jax.Array) -> Scaled:
    """Undoes a scale above 1, since a small norm fits even where its square does not."""
    return Scaled(jnp.sqrt(total) / jnp.maximum(scale, 1), jnp.minimum(scale, 1))
