"""Averaging in place of a decaying learning rate. Defazio et al., 2024, arXiv:2405.15682."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import DTypeLike

from mylib._core import checks, dtypes, paths
from mylib._core.types import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    Scalar,
    ScalarOrSchedule,
)
from mylib._engine import columns, copy_of_params, each, shared, treewise
from mylib._engine.slots import SharedSlot
from mylib.contrib._parts import following, ratio
from mylib.optimizers import scale_by_rms, sgd
from mylib.schedules import warmup_constant_schedule
from mylib.transforms import add_decayed_weights, chain, scale_by_learning_rate


class ScheduleFreeState(NamedTuple):
    """`b1`, the sum of the weights, the next step's number counted from 1, the highest learning
    rate so far, and the base optimizer's state and iterate."""

    b1: jax.Array
    weight_sum: jax.Array
    step_count: jax.Array
    max_lr: jax.Array
    base_optimizer_state: OptState
    z: Params


def _leaf(
    update: jax.Array, z: jax.Array, y: jax.Array, *, share: jax.Array, gain: jax.Array
) -> tuple[jax.Array, jax.Array]:
    # The change in y, with x eliminated, since forming it divides by b1.
    z += update
    return share * (z - y) + gain * update, z


def _schedule_free(
    updates: list[jax.Array],
    state: ScheduleFreeState,
    params: list[jax.Array],
    *,
    learning_rate: jax.Array,
    b1: jax.Array,
    rest: jax.Array,
    power: jax.Array,
) -> tuple[list[jax.Array], dict]:
    highest = jnp.maximum(state.max_lr, jnp.abs(learning_rate))
    weight_sum = state.weight_sum + highest**power
    share = ratio(highest**power, weight_sum)
    rows = each(_leaf, updates, state.z, params, share=share, gain=rest * (1 - share))
    updates, z = columns(rows, 2)
    return updates, dict(b1=b1, weight_sum=weight_sum, max_lr=highest, z=z)


def _rate_at(learning_rate: ScalarOrSchedule, step_count: jax.Array) -> Scalar:
    """The rate that the base optimizer is using, which counts its steps from 0."""
    return learning_rate(step_count - 1) if callable(learning_rate) else learning_rate


def schedule_free(
    base_optimizer: GradientTransformation,
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    weight_lr_power: Scalar = 2.0,
    state_dtype: DTypeLike | None = None,
) -> GradientTransformationExtraArgs:
    """Takes gradients between the base optimizer's iterate `z` and the average `x` of those.

    The parameters being trained are `y`. To evaluate the model, get `x` from
    `schedule_free_eval_params`::

        z = z + base update
        x = weighted average of z so far
        y = b1 * x + (1 - b1) * z

    Args:
      base_optimizer: A whole optimizer, with its learning rate and without momentum.
      learning_rate: The base optimizer's learning rate again. It only sets the weights.
      b1: Plays the part of momentum.
      weight_lr_power: A step weighs the highest learning rate so far, to this power.
      state_dtype: The dtype to store `z` in. By default it is float32 or better.
    """
    checks.transformation("base_optimizer", base_optimizer)
    checks.finite_or_schedule(learning_rate=learning_rate)
    checks.fraction(b1=b1)
    checks.positive(b1=b1)
    checks.non_negative(weight_lr_power=weight_lr_power)
    checks.float_dtype(state_dtype=state_dtype)
    slots: dict[str, Any] = dict(
        b1=shared(b1),
        weight_sum=shared(0.0),
        step_count=SharedSlot(1, jnp.int32, counts_steps=True),
        max_lr=shared(0.0),
        base_optimizer_state=base_optimizer,
        z=copy_of_params(state_dtype),
    )
    rule = treewise(
        _schedule_free,
        ScheduleFreeState,
        slots,
        needs_params=True,
        learning_rate=Partial(_rate_at, learning_rate),
        b1=b1,
        rest=1 - b1,
        power=weight_lr_power,
    )
    return following("schedule_free", base_optimizer, rule)


def schedule_free_sgd(
    learning_rate: Scalar = 1.0,
    warmup_steps: int | None = None,
    b1: Scalar = 0.9,
    weight_decay: Scalar | None = None,
    weight_lr_power: Scalar = 2.0,
    state_dtype: DTypeLike | None = None,
) -> GradientTransformationExtraArgs:
    """`schedule_free` around SGD, with a linear warm-up and weight decay taken at `y`."""
    rate = _warmed_up(learning_rate, warmup_steps)
    base = (
        sgd(rate) if weight_decay is None else chain(add_decayed_weights(weight_decay), sgd(rate))
    )
    return schedule_free(base, rate, b1, weight_lr_power, state_dtype)


def schedule_free_adamw(
    learning_rate: Scalar = 0.0025,
    warmup_steps: int | None = None,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    weight_decay: Scalar = 0.0,
    weight_lr_power: Scalar = 2.0,
    state_dtype: DTypeLike | None = None,
) -> GradientTransformationExtraArgs:
    """As `schedule_free_sgd`, around AdamW without its first moment, so with no more memory."""
    checks.below_one(b2=b2)
    rate = _warmed_up(learning_rate, warmup_steps)
    base = chain(
        scale_by_rms(b2, eps, eps_in_sqrt=False, bias_correction=True),
        add_decayed_weights(weight_decay),
        scale_by_learning_rate(rate),
    )
    return schedule_free(base, rate, b1, weight_lr_power, state_dtype)


def schedule_free_eval_params(state: OptState, params: Params) -> Params:
    """The averaged parameters `x`, which are the ones to evaluate and to ship.

    `state` is that of `schedule_free`, or of a chain or a wrapper with one inside it.

    >>> tx, y = mylib.contrib.schedule_free_sgd(1.0, b1=0.5), jnp.array(0.0)
    >>> state = tx.init(y)
    >>> for _ in range(2):
    ...     update, state = tx.update(jnp.array(1.0), state, y)
    ...     y += update
    >>> float(state.z), float(y), float(mylib.contrib.schedule_free_eval_params(state, y))
    (-2.0, -1.75, -1.5)
    """

    def is_ours(node: Any) -> bool:
        return getattr(node, "_fields", None) == ScheduleFreeState._fields

    found = list(filter(is_ours, jax.tree.leaves(state, is_leaf=is_ours)))
    if not found:
        raise ValueError(
            "schedule_free_eval_params requires a ScheduleFreeState, but there is none in this "
            f"{type(state).__name__}. Pass the optimizer's state first, then the parameters."
        )
    leaves, structure = paths.flatten(params)
    for own in found:
        iterates = paths.align(structure, own.z, names=("params", "state.z"))
        both = enumerate(zip(leaves, iterates, strict=True))
        pairs = ((i, y, z) for i, (y, z) in both if dtypes.is_inexact(y) and dtypes.is_inexact(z))
        paths.require_shapes(structure, pairs, ("params", "state.z"))
        leaves = [_average(y, z, own.b1) for y, z in zip(leaves, iterates, strict=True)]
    return structure.unflatten(leaves)


def _average(y: Any, z: Any, b1: jax.Array) -> Any:
    if not (dtypes.is_inexact(y) and dtypes.is_inexact(z)):
        return y
    y = jnp.asarray(y)
    wide, z, b1 = (jnp.asarray(x, dtypes.wide(y.dtype, z.dtype)) for x in (y, z, b1))
    return (wide + (1 - b1) / b1 * (wide - z)).astype(y.dtype)


def _warmed_up(learning_rate: Scalar, steps: int | None) -> ScalarOrSchedule:
    """A rate that is `learning_rate * t / steps` at step `t`, counted from 1, until it is whole."""
    if steps is None:
        return learning_rate
    checks.non_negative(warmup_steps=steps)
    steps = steps + (steps == 0)
    return warmup_constant_schedule(learning_rate / steps, learning_rate, steps - 1)
