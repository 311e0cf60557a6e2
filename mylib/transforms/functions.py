"""Transformations from plain functions."""

from collections.abc import Callable
from typing import Any

import jax

from mylib._core import checks, dtypes, paths
from mylib._core.types import EmptyState, GradientTransformationExtraArgs, OptState, Params, Updates
from mylib._engine import staging


def init_empty_state(params: Params) -> EmptyState:
    """The `init` of a transformation that remembers nothing."""
    return EmptyState()


def stateless(f: Callable[[Updates, Params], Updates]) -> GradientTransformationExtraArgs:
    """A transformation that returns `f(updates, params)`. Both reach `f` as they were given."""
    checks.function(f=f)

    def update(
        updates: Updates, state: OptState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, OptState]:
        staging.require_state("stateless", EmptyState, state)
        return f(updates, params), EmptyState()

    return GradientTransformationExtraArgs(init_empty_state, update)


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
