"""Numbers that describe a whole tree. They are computed in float32 or better."""

import functools

import jax
import jax.numpy as jnp

from mylib._core import dtypes, norms, paths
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
    return _norm([leaf for leaf in jax.tree.leaves(tree) if dtypes.is_numeric(leaf)], ord, squared)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _norm(leaves: list[jax.Array], ord: int | float | str | None, squared: bool) -> jax.Array:
    if ord in (None, 2):
        return _vdot(leaves, leaves).real if squared else norms.norm(leaves)
    dtype = dtypes.wide(*(leaf.dtype for leaf in leaves))
    reduce = functools.partial(jnp.sum if ord == 1 else jnp.max, initial=0)
    parts = [reduce(jnp.abs(dtypes.cast(leaf, dtype))) for leaf in leaves]
    value = reduce(jnp.array(parts, dtypes.real(dtype)))
    return value * value if squared else value


def global_norm(updates: Tree) -> jax.Array:
    """The Euclidean norm of all the entries of a tree: `tree.norm(updates)`."""
    return norm(updates)


def vdot(tree_x: Tree, tree_y: Tree) -> jax.Array:
    """The inner product of two trees of one structure. The first is conjugated."""
    xs, structure = paths.flatten(tree_x)
    ys = paths.align(structure, tree_y, names=("tree_x", "tree_y"))
    used = [i for i, x in enumerate(xs) if dtypes.is_numeric(x) and dtypes.is_numeric(ys[i])]
    for i in used:
        if jnp.shape(xs[i]) != jnp.shape(ys[i]):
            raise ValueError(
                f"vdot needs equal shapes, but at {paths.place(structure, i)} they are "
                f"{jnp.shape(xs[i])} and {jnp.shape(ys[i])}."
            )
    return _vdot([xs[i] for i in used], [ys[i] for i in used])


@functools.partial(jax.jit, inline=True)
def _vdot(xs: list[jax.Array], ys: list[jax.Array]) -> jax.Array:
    dtype = dtypes.wide(*(leaf.dtype for leaf in xs + ys))
    parts = [
        jnp.sum(jnp.conj(dtypes.cast(x, dtype)) * dtypes.cast(y, dtype))
        for x, y in zip(xs, ys, strict=True)
    ]
    return jnp.array(parts, dtype).sum()


def size(tree: Tree) -> int:
    """The number of entries in all the tree's arrays."""
    return sum(jnp.size(leaf) for leaf in jax.tree.leaves(tree) if dtypes.is_array(leaf))
