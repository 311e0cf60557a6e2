"""What every matrix optimizer is made of: a rule for the matrices, and Adam for the rest."""

import functools
from collections.abc import Callable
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
from mylib._engine.routing import views_of
from mylib._engine.views import View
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
) -> GradientTransformationExtraArgs:
    """A `partition` by routing. Each half must have a field `mu` in the parameters' shapes."""

    @functools.cache
    def halves(views: tuple[View, ...]) -> GradientTransformation:
        names = {view.name for view in views}
        labels = functools.partial(
            jax.tree.map_with_path, lambda path, _: label if name_of(path) in names else "adam"
        )
        return partition({"adam": for_the_rest, label: for_matrices(views)}, labels)

    def init(params: Params) -> OptState:
        return halves(views_of(params, routing)).init(params)

    def bind(updates: Updates, state: OptState, bind_member: staging.BindMember) -> staging.Step:
        staging.require_state("A matrix optimizer", PartitionState, state)
        # The state shows the tree as `init` saw it, whereas some gradients may be None.
        first, second = map(_momentum, state.inner_states.values())
        params = jax.tree.map(
            lambda a, b: b if paths.is_hollow(a) else a, first, second, is_leaf=paths.is_hollow
        )
        return bind_member(halves(views_of(params, routing)), updates, state)

    return staging.composite(init, [for_the_rest, for_matrices(())], bind)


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
