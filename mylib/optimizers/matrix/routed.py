"""What every matrix optimizer is made of: a rule for the matrices, and Adam for the rest."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from mylib._core import paths
from mylib._core.paths import name_of
from mylib._core.types import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    MaskOrFn,
    OptState,
    Params,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import staging
from mylib._engine.views import View
from mylib.routing.deciding import Roles, roles_of
from mylib.transforms import (
    PartitionState,
    add_decayed_weights,
    chain,
    partition,
    scale_by_learning_rate,
)


def routed(
    for_matrices: Callable[[tuple[View, ...]], GradientTransformation],
    for_the_rest: GradientTransformation,
    routing: MaskOrFn | None,
    label: str = "matrix",
    for_tables: GradientTransformation | None = None,
) -> GradientTransformationExtraArgs:
    """A `partition` by routing. Each part must have a field `mu` in the parameters' shapes."""
    others: dict[Hashable, GradientTransformation] = {"adam": for_the_rest}
    if for_tables:
        others["table"] = for_tables

    @functools.cache
    def parts(roles: Roles) -> GradientTransformation:
        known = dict.fromkeys(roles.tables if for_tables else (), "table")
        known |= {view.name: label for view in roles.views}
        labels = functools.partial(
            jax.tree.map_with_path, lambda path, _: known.get(name_of(path), "adam")
        )
        return partition({**others, label: for_matrices(roles.views)}, labels)

    def init(params: Params) -> OptState:
        return parts(roles_of(params, routing)).init(params)

    def bind(updates: Updates, state: OptState, bind_member: staging.BindMember) -> staging.Step:
        staging.require_state("A matrix optimizer", PartitionState, state)
        # The state shows the tree as `init` saw it, whereas some gradients may be None.
        params = jax.tree.map(
            lambda *nodes: next((x for x in nodes if not paths.is_hollow(x)), nodes[-1]),
            *map(_momentum, state.inner_states.values()),
            is_leaf=paths.is_hollow,
        )
        return bind_member(parts(roles_of(params, routing)), updates, state)

    return staging.composite(init, [*others.values(), for_matrices(())], bind)


def _momentum(state: OptState) -> Params:
    def has_it(node: Any) -> bool:
        return "mu" in getattr(node, "_fields", ())

    return next(filter(has_it, jax.tree.leaves(state, is_leaf=has_it))).mu


def descend(
    direction: GradientTransformation,
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule,
    mask: MaskOrFn | None,
) -> GradientTransformationExtraArgs:
    """Steps by `-learning_rate * (direction + weight_decay * params)`, as AdamW does."""
    decay = add_decayed_weights(weight_decay, mask)
    return chain(direction, decay, scale_by_learning_rate(learning_rate))
