"""Turns a rule, which is an optimizer's mathematics, into a transformation."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from mylib._core import dtypes, paths
from mylib._core.types import (
    EmptyState,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    Updates,
)
from mylib._engine import hyperparameters, staging
from mylib._engine.hyperparameters import Options
from mylib._engine.slots import KeySlot, Slot, advance_count, advance_key

Rule: TypeAlias = Callable[..., tuple[Any, dict[str, Any]]]
Slots: TypeAlias = Mapping[str, Slot | KeySlot]


def leafwise(
    rule: Rule,
    state_type: Any = EmptyState,
    slots: Slots | None = None,
    *,
    needs_params: bool = False,
    **hyper: Any,
) -> GradientTransformationExtraArgs:
    """A transformation that treats each leaf on its own.

    Args:
      rule: `rule(grad, state, param, **hyper)` returns one leaf's update and a dict of its new
        slots. `state` holds that leaf's slots, and `count`, if the type has one, includes this
        step. All arrays come in one precision, float32 or better.
      state_type: A NamedTuple whose fields are the slots and, optionally, `count`.
      slots: How each field starts; see `zeros` and `squares`.
      needs_params: Whether the rule reads `param`. If not, it gets None.
      **hyper: Booleans, strings and None reach the rule as they are, numbers as arrays, a schedule
        as its value at this step, and `average(b)` as a `Decay`.
    """
    return _transformation(rule, True, state_type, slots or {}, needs_params, hyper)


def treewise(
    rule: Rule,
    state_type: Any = EmptyState,
    slots: Slots | None = None,
    *,
    needs_params: bool = False,
    **hyper: Any,
) -> GradientTransformationExtraArgs:
    """As `leafwise`, for a rule that needs the whole tree at once.

    The gradients, the parameters and each slot are lists, with an entry for each leaf that takes
    part. The rule may also return a new `count`. It uses `each` for its per-leaf arithmetic.
    """
    return _transformation(rule, False, state_type, slots or {}, needs_params, hyper)


def each(function: Callable[..., Any], *lists: Sequence[Any], **hyper: Any) -> list[Any]:
    """Maps a function over lists of leaves, tracing it once for each distinct shape.

    The numbers in `hyper` are given the precision of the leaf from the first list.
    """
    options, numbers = hyperparameters.split(hyper)
    compiled = _compiled(function, options)

    @functools.cache
    def numbers_for(dtype: np.dtype) -> dict[str, Any]:
        return jax.tree.map(lambda x: hyperparameters.for_leaves(x, dtype), numbers)

    return [compiled(*args, **numbers_for(args[0].dtype)) for args in zip(*lists, strict=True)]


@functools.lru_cache(maxsize=1024)
def _compiled(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    return jax.jit(functools.partial(function, **dict(options)))


def _transformation(
    rule: Rule,
    per_leaf: bool,
    state_type: Any,
    slots: Slots,
    needs_params: bool,
    hyper: dict[str, Any],
) -> GradientTransformationExtraArgs:
    options, numbers = hyperparameters.split(hyper)
    arrays = {name: slot for name, slot in slots.items() if isinstance(slot, Slot)}
    keys = {name: slot for name, slot in slots.items() if isinstance(slot, KeySlot)}
    plan = _Plan(
        rule,
        per_leaf,
        needs_params,
        options,
        slots=tuple((name, slot.is_real) for name, slot in arrays.items()),
        keys=tuple((name, jax.random.key_impl(slot.key)) for name, slot in keys.items()),
    )

    def init(params: Params) -> OptState:
        fields = {name: jax.tree.map(slot.create, params) for name, slot in arrays.items()}
        fields |= {name: slot.create() for name, slot in keys.items()}
        if "count" in state_type._fields:
            fields["count"] = jnp.zeros((), jnp.int32)
        return state_type(**fields)

    def bind(updates: Updates, state: OptState) -> staging.Step:
        staging.require_state(plan.name, state_type, state)
        return jax.tree_util.Partial(_step, plan, hyperparameters.evaluate(numbers, state))

    return GradientTransformationExtraArgs(init, staging.StagedUpdate(bind))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Plan:
    """All that decides a step's code. Transformations with equal plans share their compilation."""

    rule: Rule
    per_leaf: bool
    needs_params: bool
    options: Options
    slots: tuple[tuple[str, bool], ...]  # Each name, and whether the slot is real.
    keys: tuple[tuple[str, Any], ...]  # Each name, and the key's generator.

    @property
    def name(self) -> str:
        return self.rule.__name__.lstrip("_")


def _step(
    plan: _Plan,
    numbers: dict[str, Any],
    updates: Updates,
    state: OptState,
    params: Params,
    extra: staging.Extra,
) -> tuple[Updates, OptState]:
    grads, structure = paths.flatten(updates, keep=paths.is_hollow)
    stored = {
        name: paths.align(structure, getattr(state, name), names=("updates", f"state.{name}"))
        for name, _ in plan.slots
    }
    active = _active_leaves(plan, structure, grads, stored)
    # Scalars of the state: as they will be stored, and as the rule sees them.
    kept, seen = _advance(plan, state)
    for name, is_real in plan.slots:
        seen[name] = [_load(stored[name][i], grads[i].dtype, is_real) for i in active]
    inputs = [
        dtypes.cast(grads[i], dtypes.wide(grads[i].dtype, *(s[i].dtype for s in stored.values())))
        for i in active
    ]
    weights = _parameters(plan, structure, params, active, inputs)
    hyper = dict(plan.options) | hyperparameters.at_step(numbers, kept.get("count"))

    apply = _apply_per_leaf if plan.per_leaf else _apply_to_tree
    outputs, changed = apply(plan, inputs, _replace(state, seen), weights, hyper)

    for i, output in zip(active, outputs, strict=True):
        if output.shape != grads[i].shape:
            raise ValueError(
                f"{plan.name}: the update at {paths.place(structure, i)} would have shape "
                f"{output.shape}, not {grads[i].shape}. Give hyperparameters as scalars."
            )
        grads[i] = output
    for name, leaves in stored.items():
        for i, value in zip(active, changed.pop(name), strict=True):
            if jnp.iscomplexobj(value) and not jnp.iscomplexobj(leaves[i]):
                raise ValueError(
                    f"{plan.name}: the gradient at {paths.place(structure, i)} is complex, but "
                    f"state.{name} is real. Call init with complex parameters."
                )
            leaves[i] = dtypes.cast(value, leaves[i].dtype)
        kept[name] = structure.unflatten(leaves)
    kept |= {name: dtypes.cast(value, kept[name].dtype) for name, value in changed.items()}
    return structure.unflatten(grads), _replace(state, kept)


def _apply_to_tree(
    plan: _Plan, grads: list[jax.Array], state: OptState, params: list[Any], hyper: dict[str, Any]
) -> tuple[list[jax.Array], dict[str, Any]]:
    return plan.rule(grads, state, params, **hyper)


def _apply_per_leaf(
    plan: _Plan, grads: list[jax.Array], state: OptState, params: list[Any], hyper: dict[str, Any]
) -> tuple[list[jax.Array], dict[str, Any]]:
    states = [
        _replace(state, {name: getattr(state, name)[i] for name, _ in plan.slots})
        for i in range(len(grads))
    ]
    results = each(plan.rule, grads, states, params, **hyper)
    changed = {name: [slots[name] for _, slots in results] for name, _ in plan.slots}
    return [update for update, _ in results], changed


def _active_leaves(
    plan: _Plan, structure: PyTreeDef, grads: list[Any], stored: dict[str, list[Any]]
) -> list[int]:
    """The leaves that have a gradient and are not integers."""
    active = [i for i, grad in enumerate(grads) if not paths.is_hollow(grad)]
    for name, leaves in stored.items():
        for i in active:
            shape = getattr(leaves[i], "shape", None)
            if shape != grads[i].shape:
                found = "no array" if shape is None else f"shape {shape}"
                raise ValueError(
                    f"{plan.name}: the gradient at {paths.place(structure, i)} has shape "
                    f"{grads[i].shape}, but state.{name} has {found} there. "
                    "Call init with the parameters that are being trained."
                )
        active = [i for i in active if dtypes.is_inexact(leaves[i])]
    return active


def _advance(plan: _Plan, state: OptState) -> tuple[dict[str, Any], dict[str, Any]]:
    kept, seen = {}, {}
    if "count" in getattr(state, "_fields", ()):
        kept["count"] = seen["count"] = advance_count(state.count)
    for name, impl in plan.keys:
        kept[name], seen[name] = advance_key(getattr(state, name), impl)
    return kept, seen


def _load(value: jax.Array, grad_dtype: np.dtype, is_real: bool) -> jax.Array:
    dtype = dtypes.wide(value.dtype, grad_dtype)
    if not is_real:
        return dtypes.cast(value, dtype)
    return dtypes.cast(value.real if jnp.iscomplexobj(value) else value, dtypes.real(dtype))


def _parameters(
    plan: _Plan, structure: PyTreeDef, params: Params, active: list[int], grads: list[jax.Array]
) -> list[jax.Array | None]:
    if not plan.needs_params:
        return [None] * len(active)
    leaves: list[Any] = (
        [None] * structure.num_leaves if params is None else structure.flatten_up_to(params)
    )
    for i in active:
        if leaves[i] is None:
            missing = "params is None" if params is None else f"{paths.place(structure, i)} is None"
            raise ValueError(
                f"{plan.name} needs the parameters, but {missing}. "
                "Call update(grads, state, params)."
            )
    return [dtypes.cast(leaves[i], grad.dtype) for i, grad in zip(active, grads, strict=True)]


def _replace(state: OptState, fields: dict[str, Any]) -> OptState:
    return state._replace(**fields) if fields else state
