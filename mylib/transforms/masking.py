"""Giving different parameters different treatment."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax

from mylib._core import checks
from mylib._core.types import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    MaskOrFn,
    OptState,
    Params,
    Updates,
)
from mylib._engine import Extra, labels, wrapper
from mylib._engine.execution import Step
from mylib._engine.layout import MIGRATE
from mylib._engine.wrappers import member
from mylib.transforms.scaling import set_to_zero

# Extra arguments that are functions of all the parameters, as line searches take.
_OBJECTIVES = ("value_fn", "obj_fn", "residual_fn", "grad_fn")


class MaskedState(NamedTuple):
    """The state of `masked`."""

    inner_state: OptState


class PartitionState(NamedTuple):
    """The state of `partition`: a `MaskedState` for each label."""

    inner_states: Mapping[Hashable, MaskedState]


def masked(
    inner: GradientTransformation, mask: MaskOrFn, *, mask_compatible_extra_args: bool = False
) -> GradientTransformationExtraArgs:
    """Applies `inner` where the mask is true, and keeps state only there.

    Elsewhere the updates pass through unchanged. To stop them, use `freeze`. An objective such as
    `value_fn` reaches `inner` as a function of its own part, with the other parameters held still.

    Args:
      inner: The transformation to restrict.
      mask: Booleans in the structure of the parameters or of their outer levels, or a function that
        returns them. `update` calls the function again, on the updates if it has no parameters,
        so it should look at paths and shapes, not at values.
      mask_compatible_extra_args: Whether to mask extra arguments that are shaped like the updates.

    >>> tx = mylib.masked(mylib.scale(10.0), {"w": True, "b": False})
    >>> grads = {"w": jnp.ones(1), "b": jnp.ones(1)}
    >>> tx.update(grads, tx.init(grads))[0]
    {'b': Array([1.], dtype=float32), 'w': Array([10.], dtype=float32)}
    """
    checks.transformation("inner", inner)
    cut, members = _cut("mask", mask, {True: True}, mask_compatible_extra_args), [member(inner)]
    state = MaskedState(lambda params: _init_parts(cut, members, params)[True].inner_state)
    return wrapper(_masked, state, kind="forwards", compiled=True, cut=cut, members=members)


def partition(
    transforms: Mapping[Hashable, GradientTransformation],
    param_labels: MaskOrFn,
    *,
    mask_compatible_extra_args: bool = False,
) -> GradientTransformationExtraArgs:
    """Gives each parameter the transformation that its label names.

    Args:
      transforms: The transformation for each label.
      param_labels: Labels, in any of the forms that `masked` takes for a mask.
      mask_compatible_extra_args: Whether to mask extra arguments that are shaped like the updates.

    >>> tx = mylib.partition(
    ...     {"slow": mylib.sgd(0.5), "fast": mylib.sgd(2.0)}, {"body": "slow", "head": "fast"}
    ... )
    >>> grads = {"body": jnp.ones(1), "head": jnp.ones(1)}
    >>> tx.update(grads, tx.init(grads))[0]
    {'body': Array([-0.5], dtype=float32), 'head': Array([-2.], dtype=float32)}
    """
    if not isinstance(transforms, Mapping):
        raise ValueError(
            f"transforms must be a dict from label to transformation, but it is {transforms!r}."
        )
    for label, tx in transforms.items():
        checks.transformation(f"transforms[{label!r}]", tx)
    parts = {label: label for label in transforms}
    cut = _cut("param_labels", param_labels, parts, mask_compatible_extra_args, tuple(parts))
    return _partitioned(cut, *transforms.values())


def freeze(mask: MaskOrFn) -> GradientTransformationExtraArgs:
    """Zeroes the updates where the mask is true.

    Put it last in a chain, or weight decay that comes after it will still move those parameters.
    `selective_transform` also saves their optimizer state.
    """
    return masked(set_to_zero(), mask)


def selective_transform(
    optimizer: GradientTransformation, *, freeze_mask: MaskOrFn
) -> GradientTransformationExtraArgs:
    """Freezes the parameters where the mask is true, and runs `optimizer` on the others."""
    checks.transformation("optimizer", optimizer)
    cut = _cut("freeze_mask", freeze_mask, {"train": False, "freeze": True}, False)
    return _partitioned(cut, optimizer, set_to_zero())


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["marks"],
    meta_fields=["argument", "allowed", "parts", "masks_extra"],
)
@dataclasses.dataclass(frozen=True)
class _Cut:
    """How the tree is shared among members."""

    argument: str  # The name under which the user passed `marks`.
    marks: MaskOrFn
    allowed: tuple[Hashable, ...]
    parts: tuple[tuple[Hashable, Hashable], ...]  # Each member's key in the state, and its label.
    masks_extra: bool

    def of(self, tree: Params) -> labels.Grouping:
        return labels.group(self.argument, self.marks, tree, self.allowed)


def _cut(
    argument: str,
    marks: MaskOrFn,
    parts: dict[Hashable, Hashable],
    masks_extra: bool,
    allowed: tuple[Hashable, ...] = (True, False),
) -> _Cut:
    known = labels.constant(argument, marks)
    return _Cut(argument, known, allowed, tuple(parts.items()), bool(masks_extra))


def _partitioned(cut: _Cut, *given: GradientTransformation) -> GradientTransformationExtraArgs:
    members = list(map(member, given))
    state = PartitionState(lambda params: _init_parts(cut, members, params))  # type: ignore[arg-type]
    return wrapper(_partition, state, kind="forwards", compiled=True, cut=cut, members=members)


def _init_parts(
    cut: _Cut, members: list[GradientTransformation], params: Params
) -> dict[Hashable, MaskedState]:
    grouping = cut.of(params)
    with labels.splitting(params):
        return {
            key: MaskedState(tx.init(grouping.select(params, label)))
            for (key, label), tx in zip(cut.parts, members, strict=True)
        }


def _partition(
    updates: Updates,
    state: PartitionState,
    params: Params,
    extra: Extra,
    *,
    cut: _Cut,
    members: list[Step],
) -> tuple[Updates, PartitionState]:
    if state.inner_states.keys() != dict(cut.parts).keys():
        raise ValueError(
            f"partition: the state has the labels {list(state.inner_states)}, but transforms has "
            f"{list(dict(cut.parts))}. Use the state from this optimizer's init. {MIGRATE}"
        )
    model = labels.as_init_saw(updates, params)
    grouping = cut.of(model)
    structure: Any = jax.tree.structure(updates)
    trees = [n for n, x in extra.items() if cut.masks_extra and structure == jax.tree.structure(x)]
    functions = [n for n in _OBJECTIVES if callable(extra.get(n)) and params is not None]
    results, states = {}, {}
    for (key, label), update in zip(cut.parts, members, strict=True):
        own = {name: grouping.select(extra[name], label) for name in trees}
        own |= {name: _of_part(name, extra[name], grouping, label, params) for name in functions}
        with labels.splitting(model):
            results[label], inner_state = update(
                grouping.select(updates, label),
                state.inner_states[key].inner_state,
                grouping.select(params, label),
                **extra | own,
            )
        states[key] = state.inner_states[key]._replace(inner_state=inner_state)
    return grouping.merge(updates, results), state._replace(inner_states=states)


def _masked(
    updates: Updates, state: MaskedState, params: Params, extra: Extra, **settings: Any
) -> tuple[Updates, MaskedState]:
    updates, new = _partition(updates, PartitionState({True: state}), params, extra, **settings)
    return updates, new.inner_states[True]


def _of_part(
    name: str, objective: Callable, grouping: labels.Grouping, label: Hashable, params: Params
) -> Callable:
    """`objective` as a function of the parameters that have `label`."""

    @functools.wraps(objective)
    def of_part(part: Params, *args: Any, **kwargs: Any) -> Any:
        result = objective(grouping.merge(params, {label: part}), *args, **kwargs)
        return grouping.select(result, label) if name == "grad_fn" else result

    return of_part
