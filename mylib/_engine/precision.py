"""The two ends of an update: checking and widening the gradients, and rounding the result.

In between, a leaf takes part if it is a floating-point array. Any other is None or integer zeros.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from mylib._core import dtypes, paths
from mylib._core.types import Params, Tree, Updates


def enter(
    grads: Updates, params: Params, reshapes: bool, rounds: bool
) -> tuple[Updates, Callable[[Updates], Updates]]:
    """The gradients as a step takes them, and a function that gives its result the final dtypes.

    A gradient whose update will be in half precision is left so, for `widened` or a rule to widen:
    XLA would store a float32 copy of it for a rule that branches.

    Args:
      grads: The gradients as the user gave them.
      params: Likewise.
      reshapes: Whether the gradients, or the result, may be unlike the parameters.
      rounds: Whether each update must have its parameter's dtype.
    """
    leaves, structure = paths.flatten(grads)
    partners = _partners(structure, trained(grads, params), reshapes)
    if not reshapes:
        _require_match(structure, leaves, partners)
    results = list(map(_result_dtype, leaves, partners))
    inputs = list(map(_as_input, leaves, partners, results))
    if rounds:
        results = [r and getattr(p, "dtype", r) for r, p in zip(results, partners, strict=True)]

    def finish(updates: Updates) -> Updates:
        if has_slow_weights(updates) and not has_slow_weights(grads):
            finish_slow = enter(grads, getattr(params, "slow", None), True, rounds)[1]
            return updates._make([finish(updates.fast), finish_slow(updates.slow)])
        outputs, shape = paths.flatten(updates)
        if shape != structure:
            return updates
        return structure.unflatten(map(_as_output, outputs, results, leaves, inputs, partners))

    return structure.unflatten(inputs), finish


def widened(tree: Tree) -> Tree:
    """The tree with float32 in place of half precision."""
    return jax.tree.map(lambda x: dtypes.widen(jnp.asarray(x)) if dtypes.is_half(x) else x, tree)


def beside(grads: Updates, params: Params) -> Params:
    """The parameters that have gradients. Any other may be a function, which `jit` rejects."""
    if params is None:
        return None
    leaves, structure = paths.flatten(grads)
    partners = _partners(structure, params, False)
    pairs = zip(leaves, partners, strict=True)
    return structure.unflatten([None if grad is None else param for grad, param in pairs])


def has_slow_weights(tree: Tree) -> bool:
    """Whether a tree is `lookahead`'s pair, whose gradients are for the fast weights alone."""
    return getattr(tree, "_fields", None) == ("fast", "slow")


def trained(grads: Updates, params: Params) -> Params:
    """The parameters that the gradients are for."""
    return params.fast if has_slow_weights(params) and not has_slow_weights(grads) else params


def _partners(structure: PyTreeDef, params: Params, may_differ: bool) -> list[Any]:
    """The parameter of each gradient, or None."""
    try:
        if params is not None:
            return paths.align(structure, params, names=("updates", "params"))
    except ValueError:
        if not may_differ:
            raise
    return [None] * structure.num_leaves


def _require_match(structure: PyTreeDef, grads: list[Any], params: list[Any]) -> None:
    both = enumerate(zip(grads, params, strict=True))
    pairs = [
        (i, grad, param) for i, (grad, param) in both if grad is not None and param is not None
    ]
    paths.require_shapes(structure, pairs, ("The gradient", "params"))
    for index, grad, param in pairs:
        if np.iscomplexobj(grad) and dtypes.is_inexact(param) and not np.iscomplexobj(param):
            raise ValueError(
                f"The gradient at {paths.place(structure, index)} is complex, but the parameter is "
                "real. Pass the gradient's real part."
            )


def _result_dtype(grad: Any, param: Any) -> np.dtype | None:
    """The dtype of a leaf's update, or None if the leaf is to be left alone."""
    if not dtypes.is_numeric(grad):
        return None
    own = jax.typeof(grad)
    if not dtypes.is_array(param):
        return own.dtype if dtypes.is_inexact(grad) else np.dtype(np.float32)
    if not dtypes.is_inexact(param):
        return None
    if own.weak_type or not dtypes.is_inexact(grad):
        return jax.typeof(param).dtype
    return dtypes.promoted(own.dtype, jax.typeof(param).dtype)


def _as_input(grad: Any, param: Any, result: np.dtype | None) -> Any:
    if result is not None:
        return dtypes.cast(grad if isinstance(grad, jax.Array) else jnp.asarray(grad), result)
    if not dtypes.is_array(grad):
        return grad
    # Any library's `apply_updates` can add these, as it cannot a `float0` gradient.
    if _is_integer(param) and np.shape(grad) == np.shape(param):
        return jnp.zeros_like(param)
    return jnp.zeros(np.shape(grad), jnp.int32)


def _is_integer(leaf: Any) -> bool:
    return dtypes.is_numeric(leaf) and not dtypes.is_inexact(leaf)


def _as_output(update: Any, result: np.dtype | None, grad: Any, idle: Any, param: Any) -> Any:
    if result is None:
        if grad is not None and _is_integer(param):
            return jnp.zeros_like(param)
        return grad if dtypes.is_array(param) else idle
    is_too_wide = (
        isinstance(update, jax.Array)
        and dtypes.is_inexact(update)
        and jnp.iscomplexobj(update) == (result.kind == "c")
        and update.dtype.itemsize >= result.itemsize
    )
    return dtypes.cast(update, result) if is_too_wide else update
