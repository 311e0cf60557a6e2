"""Giving different parameters different treatment."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
from jax.tree_util import Partial

from mylib._core import checks
from mylib._core.types import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    MaskOrFn,
    OptState,
    Params,
    Updates,
)
from mylib._engine import labels, staging
from mylib.transforms.scaling import set_to_zero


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

    Elsewhere the updates pass through unchanged. To stop them, use `freeze`.

    Args:
      inner: The transformation to restrict.
      mask: Booleans in the structure of the parameters or of their outer levels, or a function that
        returns them. `init` calls the function on the parameters and `update` on the updates, so it
        should look at paths and shapes, not at values.
      mask_compatible_extra_args: Whether to mask extra arguments that are shaped like the updates.

    >>> tx = mylib.masked(mylib.scale(10.0), {"w": True, "b": False})
    >>> grads = {"w": jnp.ones(1), "b": jnp.ones(1)}
    >>> tx.update(grads, tx.init(grads))[0]
    {'b': Array([1.], dtype=float32), 'w': Array([10.], dtype=float32)}
    """
    checks.transformation("inner", inner)

    def init(params: Params) -> OptState:
        grouping = labels.group("mask", mask, params, (True, False))
        return MaskedState(inner.init(grouping.select(params, True)))

    def bind(updates: Updates, state: OptState, bind_member: staging.BindMember) -> staging.Step:
        staging.require_state("masked", MaskedState, state)
        grouping = labels.group("mask", mask, updates, (True, False))
        step = bind_member(inner, grouping.select(updates, True), state.inner_state)
        return Partial(_masked_step, grouping, step, _MaskExtra(mask_compatible_extra_args))

    return staging.composite(init, [inner], bind)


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
    members = dict(transforms)
    for label, member in members.items():
        checks.transformation(f"transforms[{label!r}]", member)

    def init(params: Params) -> OptState:
        grouping = labels.group("param_labels", param_labels, params, tuple(members))
        return PartitionState(
            {key: MaskedState(m.init(grouping.select(params, key))) for key, m in members.items()}
        )

    def bind(updates: Updates, state: OptState, bind_member: staging.BindMember) -> staging.Step:
        staging.require_state("partition", PartitionState, state)
        if state.inner_states.keys() != members.keys():
            raise ValueError(
                f"partition: the state has the labels {list(state.inner_states)}, but transforms "
                f"has {list(members)}. Use the state from this optimizer's init."
            )
        grouping = labels.group("param_labels", param_labels, updates, tuple(members))
        steps = {
            key: bind_member(m, grouping.select(updates, key), state.inner_states[key].inner_state)
            for key, m in members.items()
        }
        return Partial(_partition_step, grouping, steps, _MaskExtra(mask_compatible_extra_args))

    return staging.composite(init, members.values(), bind)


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

    def label(tree: Params) -> Params:
        grouping = labels.group("freeze_mask", freeze_mask, tree, (True, False))
        return grouping.structure.unflatten("freeze" if x else "train" for x in grouping.labels)

    return partition({"train": optimizer, "freeze": set_to_zero()}, label)


@jax.tree_util.register_static
class _MaskExtra(int):
    """A flag that stays a Python value under `jit`."""


def _partition_step(
    grouping: labels.Grouping,
    steps: Mapping[Hashable, staging.Step],
    mask_extra: _MaskExtra,
    updates: Updates,
    state: PartitionState,
    params: Params,
    extra: staging.Extra,
) -> tuple[Updates, PartitionState]:
    structure: Any = jax.tree.structure(updates) if mask_extra else None
    like_updates = [
        name
        for name, value in extra.items()
        if mask_extra and structure == jax.tree.structure(value)
    ]
    selections, states = {}, {}
    for label, step in steps.items():
        own = state.inner_states[label]
        selections[label], inner_state = step(
            grouping.select(updates, label),
            own.inner_state,
            grouping.select(params, label),
            extra | {name: grouping.select(extra[name], label) for name in like_updates},
        )
        states[label] = own._replace(inner_state=inner_state)
    return grouping.merge(updates, selections), state._replace(inner_states=states)


def _masked_step(
    grouping: labels.Grouping,
    step: staging.Step,
    mask_extra: _MaskExtra,
    updates: Updates,
    state: MaskedState,
    params: Params,
    extra: staging.Extra,
) -> tuple[Updates, MaskedState]:
    updates, new = _partition_step(
        grouping, {True: step}, mask_extra, updates, PartitionState({True: state}), params, extra
    )
    return updates, new.inner_states[True]
