"""Transformations from plain functions."""

from collections.abc import Callable

import jax

from mylib._core import checks, dtypes, paths
from mylib._core.types import EmptyState, GradientTransformationExtraArgs, OptState, Params, Updates
from mylib._engine import Extra, wrapper


def init_empty_state(params: Params) -> EmptyState:
    """The `init` of a transformation that remembers nothing."""
    return EmptyState()


def stateless(f: Callable[[Updates, Params], Updates]) -> GradientTransformationExtraArgs:
    """A transformation that returns `f(updates, params)`. The updates are float32 or better."""
    checks.function(f=f)
    return wrapper(_stateless, kind="reshapes", f=f)


def _stateless(
    updates: Updates, state: OptState, params: Params, extra: Extra, *, f: Callable[..., Updates]
) -> tuple[Updates, OptState]:
    return f(updates, params), state


def stateless_with_tree_map(
    f: Callable[[jax.Array, jax.Array | None], jax.Array],
) -> GradientTransformationExtraArgs:
    """A transformation that returns `f(update, param)` for each leaf that has a gradient.

    >>> tx = mylib.stateless_with_tree_map(lambda update, param: jnp.sign(update))
    >>> tx.update({"w": jnp.array([-3.0, 0.2]), "frozen": None}, tx.init(None))[0]
    {'frozen': None, 'w': Array([-1.,  1.], dtype=float32)}
    """
    checks.function(f=f)

    def over_leaves(updates: Updates, params: Params) -> Updates:
        grads, structure = paths.flatten(updates)
        leaves = [None] * len(grads)
        if params is not None:
            leaves = paths.align(structure, params, names=("updates", "params"))
        pairs = zip(grads, leaves, strict=True)
        return structure.unflatten(f(g, p) if dtypes.is_numeric(g) else g for g, p in pairs)

    return stateless(over_leaves)
