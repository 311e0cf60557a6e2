"""Numbers that describe a whole tree. They are computed in float32 or better."""

import builtins
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mylib._core import collectives, dtypes, norms, paths
from mylib._core.compiler import DROPS_NAN, widen_for_reduction
from mylib._core.types import Tree


def norm(tree: Tree, ord: int | float | str | None = None, squared: bool = False) -> jax.Array:
    """The norm of all the tree's entries, taken as one vector.

    It does not overflow or underflow on the way, and its derivative at zero is zero. None, `float0`
    and leaves that are not arrays do not count.

    Args:
      tree: A tree of arrays.
      ord: 1, 2 (or None) or infinity, which may be written "inf" or "infinity".
      squared: Return the square of the norm.

    >>> mylib.tree.norm({"a": jnp.array([3.0]), "b": jnp.array([4.0]), "frozen": None})
    Array(5., dtype=float32)
    """
    if ord not in (None, 1, 2, jnp.inf, "inf", "infinity"):
        raise ValueError(f'ord must be 1, 2, None or "inf", but it is {ord!r}.')
    return _norm(_numbers(tree), ord, squared)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _norm(leaves: list[jax.Array], ord: int | float | str | None, squared: bool) -> jax.Array:
    if ord in (None, 2):
        return _vdot(leaves, leaves).real if squared else norms.norm(leaves)
    dtype = dtypes.wide(*(leaf.dtype for leaf in leaves))
    sizes = [jnp.abs(dtypes.cast(leaf, dtype)) for leaf in leaves]
    value = (sum if ord == 1 else max)([jnp.zeros((), dtypes.real(dtype)), *sizes])
    return value * value if squared else value


def global_norm(updates: Tree, *, axis_name: collectives.AxisName = None) -> jax.Array:
    """The Euclidean norm of all the entries of a tree: `tree.norm(updates)`.

    Inside `shard_map`, `axis_name` gives the axis or axes that the leaves are split along.
    """
    if axes := collectives.axis_names(axis_name):
        return jnp.divide(*collectives.scaled_norm(list(map(jnp.asarray, _numbers(updates))), axes))
    return norm(updates)


def vdot(tree_x: Tree, tree_y: Tree) -> jax.Array:
    """The inner product of two trees of one structure. The first is conjugated."""
    xs, structure = paths.flatten(tree_x)
    ys = paths.align(structure, tree_y, names=("tree_x", "tree_y"))
    used = [i for i, x in enumerate(xs) if dtypes.is_numeric(x) and dtypes.is_numeric(ys[i])]
    paths.require_shapes(structure, ((i, xs[i], ys[i]) for i in used), ("tree_x", "tree_y"))
    return _vdot([xs[i] for i in used], [ys[i] for i in used])


@functools.partial(jax.jit, inline=True)
def _vdot(xs: list[jax.Array], ys: list[jax.Array]) -> jax.Array:
    dtype = dtypes.wide(*(leaf.dtype for leaf in xs + ys))

    def cast(x: jax.Array) -> jax.Array:
        return dtypes.cast(widen_for_reduction(x) if dtypes.is_half(x) else x, dtype)

    parts = [jnp.sum(jnp.conj(cast(x)) * cast(y)) for x, y in zip(xs, ys, strict=True)]
    return jnp.array(parts, dtype).sum()


def size(tree: Tree) -> int:
    """The number of entries in all the tree's arrays."""
    return builtins.sum(getattr(x, "size", 1) for x in jax.tree.leaves(tree) if dtypes.is_array(x))


def sum(tree: Tree, associative_reduction: bool = False) -> jax.Array:
    """The sum of all the tree's entries. Integers stay integers.

    `associative_reduction` adds the leaves' sums pairwise, and not one after another.
    """
    fold: Any = jax.tree.reduce_associative if associative_reduction else jax.tree.reduce
    # Compiled with the leaves' sums, these additions would be reordered.
    return fold(operator.add, _sums(_numbers(tree)) or [jnp.asarray(0)])


@functools.partial(jax.jit, inline=True)
def _sums(leaves: list[jax.Array]) -> list[jax.Array]:
    return [
        jnp.sum(leaf, dtype=dtypes.wide(leaf.dtype) if dtypes.is_inexact(leaf) else None)
        for leaf in leaves
    ]


def max(tree: Tree) -> jax.Array:
    """The largest of the tree's entries, in their dtype, or `-inf` if it has none."""
    return _extreme(jnp.max, jnp.maximum, -jnp.inf, _numbers(tree))


def min(tree: Tree) -> jax.Array:
    """The smallest of the tree's entries, in their dtype, or `inf` if it has none."""
    return _extreme(jnp.min, jnp.minimum, jnp.inf, _numbers(tree))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _extreme(reduce: Callable, pick: Callable, empty: float, leaves: list[jax.Array]) -> jax.Array:
    def of_leaf(leaf: Any) -> jax.Array:
        if not (DROPS_NAN and dtypes.is_inexact(leaf) and jnp.size(leaf) > 1024):
            return reduce(leaf)
        # A sum of squares is NaN only if an entry is.
        return jnp.where(jnp.isnan(jnp.sum(leaf * leaf)), jnp.nan, reduce(leaf))

    parts = [of_leaf(leaf) for leaf in leaves if leaf.size]
    return functools.reduce(pick, parts or [jnp.asarray(empty)])


@functools.partial(jax.jit, static_argnames="equal_nan", inline=True)
def allclose(
    a: Tree, b: Tree, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False
) -> jax.Array:
    """Whether `abs(a - b) <= atol + rtol * abs(b)` holds for every entry of two trees."""

    def close(x: Any, y: Any) -> jax.Array:
        # Half precision would round the tolerances, the default `atol` to 0.
        x, y = (dtypes.widen(jnp.asarray(z)) if dtypes.is_inexact(z) else z for z in (x, y))
        return jnp.allclose(x, y, rtol, atol, equal_nan)

    return jnp.array(jax.tree.leaves(jax.tree.map(close, a, b)), bool).all()


def _numbers(tree: Tree) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if dtypes.is_numeric(leaf)]
