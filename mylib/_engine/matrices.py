"""Turns a rule on stacks of matrices into a transformation.

All matrices of one shape and dtype form one stack, so a rule is compiled once for each shape.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from mylib._core import dtypes, meshes, paths
from mylib._core.types import (
    EmptyState,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    Tree,
    Updates,
)
from mylib._engine import census, hyperparameters, staging
from mylib._engine.hyperparameters import Options
from mylib._engine.rules import Rule
from mylib._engine.slots import Slot, advance_count, load, store
from mylib._engine.views import View

# From the shape of a stack, (count, inputs, outputs), and its dtype.
Start: TypeAlias = Callable[[tuple[int, int, int], np.dtype], Tree]


def matrixwise(
    rule: Rule,
    views: tuple[View, ...],
    state_type: Any = EmptyState,
    slots: Mapping[str, Slot] | None = None,
    *,
    factors: Start | None = None,
    block_size: int | None = None,
    options: Mapping[str, Hashable] | None = None,
    **hyper: Any,
) -> GradientTransformationExtraArgs:
    """A transformation of the parameters that have views.

    Args:
      rule: `rule(grad, state, **hyper)` returns a stack's update and a dict of its new fields.
        Every array in `state` but `count` has an entry for each matrix.
      views: What `routing.views_of` found.
      state_type: A NamedTuple whose fields are the slots and, optionally, `count` and `factors`.
      slots: The fields that are stored in the parameters' shapes.
      factors: Builds a stack's other state. That is stored by stack, outside the parameters' tree,
        where NNX would give it their sharding.
      block_size: Longer sides are cut into blocks.
      options: Values that choose the code to run, and reach the rule as they are.
      **hyper: As for `leafwise`.
    """
    fields = dict(slots or {})
    flags, numbers = hyperparameters.split(hyper)
    blocked = tuple(dataclasses.replace(view, block_size=block_size) for view in views)
    plan = _Plan(rule, (*flags, *(options or {}).items()), blocked, tuple(fields))

    def init(params: Params) -> OptState:
        state = {name: slot.create(params) for name, slot in fields.items()}
        index, leaves, _ = paths.flatten_by_name(params)
        index |= {piece.name: index[view.name] for view in views for piece in view.pieces}
        stacked = {}
        for key, members in plan.stacks.items():
            shape = sum(view.stack_shape[0] for view in members), *members[0].stack_shape[1:]
            start = factors and factors(shape, members[0].dtype)
            stacked[key] = meshes.varying_like(start, leaves[index[members[0].name]])
            census.report(plan.name, params, tuple(members), stacked[key])
        state |= {"factors": stacked, "count": jnp.zeros((), jnp.int32)}
        return state_type(*(state[name] for name in state_type._fields))

    def bind(updates: Updates, state: OptState) -> staging.Step:
        staging.require_state(plan.name, state_type, state)
        count = state.count if "count" in state_type._fields else None
        return jax.tree_util.Partial(_step, plan, hyperparameters.evaluate(numbers, count))

    return GradientTransformationExtraArgs(init, staging.StagedUpdate(bind))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Plan:
    rule: Rule
    options: Options
    views: tuple[View, ...]
    slots: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.rule.__name__.lstrip("_")

    @functools.cached_property
    def stacks(self) -> dict[str, list[View]]:
        """The members of each stack, by name, since containers differ in how they order leaves."""
        stacks: dict[str, list[View]] = {}
        pieces = (piece for view in self.views for piece in view.pieces)
        for view in sorted(pieces, key=lambda view: view.name):
            _, rows, columns = view.stack_shape
            stacks.setdefault(f"{rows}x{columns}_{view.dtype}", []).append(view)
        return stacks


def _step(
    plan: _Plan,
    numbers: dict[str, Any],
    updates: Updates,
    state: OptState,
    params: Params,
    extra: staging.Extra,
) -> tuple[Updates, OptState]:
    index, grads, structure = paths.flatten_by_name(updates)
    leaves = {"grad": grads} | {
        name: paths.align(structure, getattr(state, name), names=("updates", f"state.{name}"))
        for name in plan.slots
    }
    fields = getattr(state, "_fields", ())
    count = advance_count(state.count) if "count" in fields else None
    factors = dict(state.factors) if "factors" in fields else {}
    hyper = hyperparameters.at_step(numbers, count)

    # The parts of a fused matrix are extra leaves for the length of the step.
    fused = [view for view in plan.views if view.parts and view.name in index]
    for view in fused:
        index |= {piece.name: len(grads) + i for i, piece in enumerate(view.pieces)}
        for column in leaves.values():
            column += jax.lax.split(column[index[view.name]], view.parts, view.outputs[0])

    for key, views in plan.stacks.items():
        _require_fit(plan, key, views, state, {n: grads[i] for n, i in index.items()})
        active = {view.name: index[view.name] for view in views if view.name in index}
        if not active:
            continue
        old = {
            field: {name: column[i] for name, i in active.items()}
            for field, column in leaves.items()
        }
        new, factors[key] = _run_stack(
            plan, views, type(state), old, factors.get(key), count, hyper
        )
        for field, (name, i) in itertools.product(leaves, active.items()):
            leaves[field][i] = new[field][name]

    for view, column in itertools.product(fused, leaves.values()):
        parts = [column[index[piece.name]] for piece in view.pieces]
        column[index[view.name]] = jnp.concatenate(parts, view.outputs[0])
    changed = {f: structure.unflatten(x[: structure.num_leaves]) for f, x in leaves.items()}
    changed |= {"count": count, "factors": factors}
    return changed["grad"], type(state)(*(changed[name] for name in fields))


def _require_fit(
    plan: _Plan, key: str, views: list[View], state: OptState, grads: dict[str, jax.Array]
) -> None:
    for view in views:
        if view.name in grads and grads[view.name].shape != view.shape:
            raise ValueError(
                f"{plan.name}: the gradient at {view.name!r} has shape {grads[view.name].shape}, "
                f"but init saw {view.shape}. Call init with the parameters that are being trained."
            )
    if hasattr(state, "factors"):
        count, stored = sum(view.stack_shape[0] for view in views), state.factors.get(key)
        if stored is None or any(len(x) != count for x in jax.tree.leaves(stored)):
            raise ValueError(
                f"{plan.name}: the state has no factors for {count} matrices of {key}. Use the "
                "routing and the block size that the state was made with."
            )


def _run_stack(
    plan: _Plan,
    views: list[View],
    state_type: Any,
    old: dict[str, dict[str, jax.Array]],
    factors: Tree,
    count: jax.Array | None,
    hyper: dict[str, Any],
) -> tuple[dict[str, dict[str, jax.Array]], Tree]:
    dtype = dtypes.wide(views[0].dtype, *(grad.dtype for grad in old["grad"].values()))

    def stack(leaves: dict[str, jax.Array]) -> jax.Array:
        leaves = load(leaves, dtype, "free")
        idle = functools.partial(jnp.zeros, dtype=next(iter(leaves.values())).dtype)
        return jnp.concatenate(
            [v.stack(leaves[v.name]) if v.name in leaves else idle(v.stack_shape) for v in views]
        )

    def apply(stacks: dict[str, Any], factors: Tree, common: tuple) -> tuple[dict[str, Any], Tree]:
        fields = stacks | {"factors": factors, "count": common[0]}
        state = state_type(*(fields[name] for name in state_type._fields))
        update, changed = plan.rule(stacks["grad"], state, **dict(plan.options), **common[1])
        return {"grad": update} | {name: changed[name] for name in plan.slots}, changed.get(
            "factors"
        )

    stacks = {field: stack(leaves) for field, leaves in old.items()}
    stacks["grad"] = dtypes.cast(stacks["grad"], dtype)
    stacks, wide = meshes.varying_like((stacks, load(factors, dtype, "free")), stacks["grad"])
    hyper = jax.tree.map(lambda x: hyperparameters.for_leaves(x, dtype), hyper)
    results, new_factors = meshes.divided(apply, stacks, wide, (count, hyper))

    sizes = [view.stack_shape[0] for view in views]
    new = {}
    for field, leaves in old.items():
        parts = zip(views, jax.lax.split(results[field], sizes), strict=True)
        new[field] = {view.name: view.unstack(x) for view, x in parts if view.name in leaves}
    is_active = np.repeat([view.name in old["grad"] for view in views], sizes)

    def unless_idle(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(is_active.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    new_factors = store(new_factors, factors)
    if not is_active.all():
        new_factors = jax.tree.map(unless_idle, new_factors, factors)
    return jax.tree.map(meshes.placed_like, (store(new, old), new_factors), (old, factors))
