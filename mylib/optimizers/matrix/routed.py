"""What every matrix optimizer is made of: a rule for the matrices, and Adam for the rest."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from mylib._core import dtypes, paths
from mylib._core.types import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    MaskedNode,
    MaskOrFn,
    OptState,
    Params,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import Extra, census, labels, wrapper
from mylib._engine.execution import Step
from mylib._engine.layout import MIGRATE
from mylib._engine.views import View
from mylib.routing import MatrixAxes, choices, deciding, stored
from mylib.routing.choices import Routing
from mylib.transforms import (
    MaskedState,
    PartitionState,
    add_decayed_weights,
    chain,
    scale_by_learning_rate,
)

_REST, _TABLES = "adam", "table"


def routed(
    for_matrices: Callable[[tuple[View, ...]], GradientTransformation],
    for_the_rest: GradientTransformation,
    routing: Routing | None,
    label: str = "matrix",
    for_tables: GradientTransformation | None = None,
    *,
    any_table: bool = False,
    refuse: bool = True,
) -> GradientTransformationExtraArgs:
    """A `partition` by role. `init` decides the parts, and `update` reads them from the state.

    Args:
      for_matrices: Builds the matrices' rule from their views. `update` builds none: it gives the
        views, as the extra argument `views`, to the rule that was built for no matrices.
      for_the_rest: The other parameters' rule. Its state has a field `mu` in their shapes.
      routing: The user's choices.
      label: The key of the matrices' state.
      for_tables: A rule like `for_the_rest` for tables that are only inputs. It gets `views` too.
      any_table: Whether `for_tables` also takes the tables that may be tied.
      refuse: Whether a matrix whose axes are open is an error. If not, it goes with the rest.

    Returns:
      The transformation.
    """
    others = {_REST: for_the_rest} | ({_TABLES: for_tables} if for_tables else {})
    routing = choices.constant(routing)

    def init(params: Params) -> dict[Hashable, MaskedState]:
        decisions = deciding.decide(params, routing)
        if refuse:
            deciding.require_axes(decisions)
        adam = "other", "nothing shows its axes"
        census.report_roles({name: adam for name, x in decisions.items() if x.is_open})
        views = {name: view for name, x in decisions.items() if (view := x.view)}
        parts = dict.fromkeys(views, label) | {
            name: _TABLES
            for name, x in decisions.items()
            if for_tables and (x.is_embedding if any_table else x.is_input_only)
        }
        gaps = {
            implied.name: stored.gap_with(view.inputs, view.outputs)
            for implied in stored.views_in(params, views, routing)
            if (view := views[implied.name]) != implied
        }
        members = others | {label: for_matrices(tuple(views.values()))}
        return {
            key: MaskedState(tx.init(_select(params, parts, key, gaps)))
            for key, tx in members.items()
        }

    return wrapper(
        _routed,
        PartitionState(init),  # type: ignore[arg-type]
        name="A matrix optimizer",
        kind="forwards",
        compiled=True,
        members=others | {label: for_matrices(())},
        label=label,
        routing=routing,
    )


def _routed(
    updates: Updates,
    state: PartitionState,
    params: Params,
    extra: Extra,
    *,
    members: Mapping[Hashable, Step],
    label: str,
    routing: Routing | None,
) -> tuple[Updates, PartitionState]:
    if state.inner_states.keys() != members.keys():
        raise ValueError(
            f"This matrix optimizer has the parts {list(members)}, but the state has "
            f"{list(state.inner_states)}. {MIGRATE}"
        )
    moments = {key: _momentum(part) for key, part in state.inner_states.items()}
    places = _by_name(moments[_REST])
    _require_same_parameters(updates, places)
    if moments[label] is None:  # A rule without momentum has what the others left.
        left = {name: label for name, node in places.items() if isinstance(node, MaskedNode)}
        moments[label] = _select(updates, left, label, {})
    parts = {
        name: key
        for key, moment in moments.items()
        for name, node in _by_name(moment).items()
        if not paths.is_hollow(node)
    }
    # The state shows the tree as `init` saw it, whereas some gradients may be None.
    model = jax.tree.map(_first_present, *moments.values(), is_leaf=paths.is_hollow)
    gaps = {name: node for name, node in places.items() if stored.has_record(node)}
    views = _views(
        *deciding.signature(model),
        tuple(parts.items()),
        tuple((name, node.axes) for name, node in gaps.items()),
        choices.resolved(routing, model),
    )

    results, states = {}, {}
    for key, part in state.inner_states.items():
        own = functools.partial(_select, parts=parts, key=key, gaps=gaps)
        results[key], inner_state = members[key](
            own(updates), part.inner_state, own(params), **extra | {"views": views.get(key)}
        )
        states[key] = part._replace(inner_state=inner_state)
    found, structure = jax.tree.flatten_with_path(updates)
    keys = tuple(parts.get(paths.name_of(path), _REST) for path, _ in found)
    merged = labels.Grouping(structure, keys).merge(updates, results)
    return merged, state._replace(inner_states=states)


@functools.lru_cache(maxsize=64)
def _views(
    structure: PyTreeDef,
    types: tuple,
    parts: tuple[tuple[str, Hashable], ...],
    recorded: tuple[tuple[str, MatrixAxes], ...],
    routing: Hashable,
) -> dict[Hashable, stored.Views]:
    """The views for each part. The cache serves steps that cannot be compiled whole."""
    model = structure.unflatten(types)
    tables = {name for name, key in parts if key == _TABLES}
    matrices = {name for name, key in parts if key not in (_REST, _TABLES)}
    views = stored.views_in(model, matrices, routing, dict(recorded))
    found = dict.fromkeys({key for _, key in parts} - {_REST}, views)
    return found | {_TABLES: stored.table_views(model, tables, routing)}


def _select(
    tree: Params, parts: Mapping[str, Hashable], key: Hashable, gaps: Mapping[str, Any]
) -> Params:
    """The tree with a placeholder for each leaf that is in another part than `key`."""

    def keep(path: Any, leaf: Any) -> Any:
        name = paths.name_of(path)
        return leaf if parts.get(name, _REST) == key else gaps.get(name, MaskedNode())

    return jax.tree.map_with_path(keep, tree)


def _by_name(tree: Params) -> dict[str, Any]:
    found = jax.tree.leaves_with_path(tree, paths.is_hollow)
    return {paths.name_of(path): node for path, node in found}


def _first_present(*nodes: Any) -> Any:
    return next((node for node in nodes if not paths.is_hollow(node)), nodes[0])


def _momentum(state: OptState) -> Params:
    def has_it(node: Any) -> bool:
        return "mu" in getattr(node, "_fields", ())

    return next((x.mu for x in jax.tree.leaves(state, is_leaf=has_it) if has_it(x)), None)


def _require_same_parameters(updates: Updates, places: Mapping[str, Any]) -> None:
    given = _by_name(updates)
    new = [name for name, x in given.items() if name not in places and dtypes.is_inexact(x)]
    skipped = tuple(f"{name}/" if name else "" for name, x in given.items() if paths.is_hollow(x))
    gone = [x for x in places if x not in given and x and not x.startswith(skipped)]
    problems = [f"has nothing for the parameter {name!r}" for name in new[:1]]
    problems += [f"has {name!r}, which is not among the gradients" for name in gone[:1]]
    if problems:
        raise ValueError(f"This matrix optimizer's state {', and '.join(problems)}. {MIGRATE}")


def descend(
    direction: GradientTransformation,
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule,
    mask: MaskOrFn | None,
) -> GradientTransformationExtraArgs:
    """Steps by `-learning_rate * (direction + weight_decay * params)`, as AdamW does."""
    decay = add_decayed_weights(weight_decay, mask)
    return chain(direction, decay, scale_by_learning_rate(learning_rate))
