"""New trees in the shape of a given one. Leaves that are not numbers stay as they are."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from mylib._core import dtypes
from mylib._core.types import Tree


def full_like(tree: Tree, fill_value: ArrayLike, dtype: DTypeLike | None = None) -> Tree:
    """The tree with every entry set to `fill_value`, in `dtype` or else in each leaf's own."""
    return _map_numbers(lambda leaf: jnp.full_like(leaf, fill_value, dtype), tree)


def zeros_like(tree: Tree, dtype: DTypeLike | None = None) -> Tree:
    """The tree with every entry set to 0."""
    return full_like(tree, 0, dtype)


def ones_like(tree: Tree, dtype: DTypeLike | None = None) -> Tree:
    """The tree with every entry set to 1."""
    return full_like(tree, 1, dtype)


def cast(tree: Tree, dtype: DTypeLike | None) -> Tree:
    """The tree with every array in `dtype`. None changes nothing."""
    return tree if dtype is None else _map_numbers(lambda leaf: jnp.asarray(leaf, dtype), tree)


def _map_numbers(function: Callable[[Any], jax.Array], tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: function(leaf) if dtypes.is_numeric(leaf) else leaf, tree)
