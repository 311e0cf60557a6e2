"""Reading and changing the dtypes of a tree's arrays."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mylib._core import dtypes, paths
from mylib._core.types import Tree
from mylib.tree.arithmetic import map_numbers


def cast(tree: Tree, dtype: DTypeLike | None) -> Tree:
    """The tree with every array in `dtype`. None changes nothing.

    In an optimizer's state, step counts, keys and other integers stay as they are.
    """

    def convert(node: Any) -> Any:
        if _is_state(node):
            return jax.tree.map(lambda x: convert(x) if dtypes.is_inexact(x) else x, node)
        return jnp.asarray(node, dtype) if dtypes.is_numeric(node) else node

    return tree if dtype is None else jax.tree.map(convert, tree, is_leaf=_is_state)


def _is_state(node: Any) -> bool:
    fields = getattr(node, "_fields", ())
    return bool(fields) and ("count" in fields or type(node).__name__.endswith("State"))


def cast_like(tree: Tree, other_tree: Tree) -> Tree:
    """The tree with each array in the dtype of its counterpart, if that has one."""

    def like(leaf: Any, other: Any) -> Any:
        return cast(leaf, getattr(other, "dtype", None))

    return map_numbers(like, tree, other_tree)


def dtype(tree: Tree, mixed_dtype_handler: str | None = None) -> np.dtype:
    """The dtype of a tree's arrays, or the default floating-point dtype if it has none.

    Args:
      tree: A tree of arrays.
      mixed_dtype_handler: What to do if they differ. None raises a `ValueError`, "promote" gives
        the dtype of their sum, and "highest" or "lowest" picks one of them by JAX's promotion.

    >>> mylib.tree.dtype([jnp.ones(1, jnp.bfloat16), jnp.ones(1)], "lowest")
    dtype(bfloat16)
    """
    if mixed_dtype_handler not in (None, "promote", "highest", "lowest"):
        raise ValueError(
            'mixed_dtype_handler must be None, "promote", "highest" or "lowest", but it is '
            f"{mixed_dtype_handler!r}."
        )
    found = {
        jnp.result_type(leaf): paths.plain(path)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if dtypes.is_array(leaf)
    }
    if len(found) < 2:
        return next(iter(found), jnp.result_type(float))
    if mixed_dtype_handler == "promote":
        return functools.reduce(jnp.promote_types, found)
    if mixed_dtype_handler is not None:
        is_highest = mixed_dtype_handler == "highest"
        for own in found:
            if all(jnp.promote_types(own, x) == (own if is_highest else x) for x in found):
                return own
    listed = ", ".join(f"{found_dtype} at {paths.show(p)}" for found_dtype, p in found.items())
    raise ValueError(
        f"The tree has no {mixed_dtype_handler or 'single'} dtype: it holds {listed}. For one "
        'that holds them all, pass mixed_dtype_handler="promote".'
    )
