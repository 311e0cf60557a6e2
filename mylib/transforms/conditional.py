"""Running a transformation at some steps only."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from mylib._core import checks, dtypes
from mylib._core.types import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    Updates,
)
from mylib._engine import staging
from mylib._engine.slots import advance_count
from mylib.transforms._wrapping import either, no_updates, observing, without_float0


class ConditionFn(Protocol):
    """Decides from the step, counted from 0, whether a transformation runs."""

    def __call__(self, step: ArrayLike, **extra_args: Any) -> ArrayLike: ...


class ConditionallyTransformState(NamedTuple):
    """The inner state, and the number of steps, whether the transformation ran in them or not."""

    inner_state: OptState
    step: jax.Array


class ConditionallyMaskState(NamedTuple):
    """The number of steps, whether the transformation ran in them or not, and the inner state."""

    step: jax.Array
    inner_state: OptState


def conditionally_transform(
    inner: GradientTransformation,
    should_transform_fn: ConditionFn,
    forward_extra_args: bool = False,
) -> GradientTransformationExtraArgs:
    """Runs `inner` when `should_transform_fn(step)` is true, and else passes the updates on.

    The inner state stands still in between. With `forward_extra_args`, the function also gets the
    extra arguments of `update`.

    >>> tx = mylib.conditionally_transform(mylib.scale(10.0), lambda step: step >= 1)
    >>> first, state = tx.update(1.0, tx.init(0.0))
    >>> float(first), float(tx.update(1.0, state)[0])
    (1.0, 10.0)
    """
    return _conditionally(
        ConditionallyTransformState, without_float0, inner, should_transform_fn, forward_extra_args
    )


def conditionally_mask(
    inner: GradientTransformation,
    should_transform_fn: ConditionFn,
    forward_extra_args: bool = False,
) -> GradientTransformationExtraArgs:
    """As `conditionally_transform`, but emits zeros at the steps where `inner` does not run."""
    return _conditionally(
        ConditionallyMaskState, no_updates, inner, should_transform_fn, forward_extra_args
    )


def _conditionally(
    state_type: Any,
    otherwise: Callable[[Updates], Updates],
    inner: GradientTransformation,
    decide: ConditionFn,
    forward_extra_args: bool,
) -> GradientTransformationExtraArgs:
    checks.transformation("inner", inner)
    checks.function(should_transform_fn=decide)

    def init(params: Params) -> OptState:
        return state_type(step=jnp.zeros((), jnp.int32), inner_state=inner.init(params))

    def bind(
        updates: Updates,
        state: OptState,
        bind_member: staging.BindMember,
        params: Params = None,
        extra: staging.Extra | None = None,
    ) -> staging.Step:
        staging.require_state("A conditional transformation", state_type, state)
        condition = decide(state.step, **extra or {})
        checks.scalar("should_transform_fn", condition)
        step = bind_member(inner, updates, state.inner_state)
        return Partial(_conditional_step, condition, step, Partial(otherwise))

    return (observing if forward_extra_args else staging.composite)(init, [inner], bind)


def _conditional_step(
    condition: jax.Array,
    step: staging.Step,
    otherwise: Callable[[Updates], Updates],
    updates: Updates,
    state: OptState,
    params: Params,
    extra: staging.Extra,
) -> tuple[Updates, OptState]:
    result, inner_state = either(
        condition,
        state.inner_state,
        lambda: step(updates, state.inner_state, params, extra),
        lambda: (otherwise(updates), state.inner_state),
    )
    return result, state._replace(step=advance_count(state.step), inner_state=inner_state)


class ApplyIfFiniteState(NamedTuple):
    """Gradients that were not finite: how many in a row, whether the last was, how many in all."""

    notfinite_count: jax.Array
    last_finite: jax.Array
    total_notfinite: jax.Array
    inner_state: OptState


def apply_if_finite(
    inner: GradientTransformation, max_consecutive_errors: int
) -> GradientTransformationExtraArgs:
    """Emits zeros, and leaves the inner state as it is, when a gradient holds a NaN or an infinity.

    After `max_consecutive_errors` such gradients in a row it lets them through, so that a run
    that has failed shows it.
    """
    checks.transformation("inner", inner)
    checks.non_negative(max_consecutive_errors=max_consecutive_errors)

    def init(params: Params) -> OptState:
        in_a_row, total = (jnp.zeros((), jnp.int32) for _ in range(2))
        return ApplyIfFiniteState(in_a_row, jnp.ones((), bool), total, inner.init(params))

    def bind(updates: Updates, state: OptState, bind_member: staging.BindMember) -> staging.Step:
        staging.require_state("apply_if_finite", ApplyIfFiniteState, state)
        step = bind_member(inner, updates, state.inner_state)
        # As a float, any patience fits, however large.
        return Partial(_step_if_finite, 1.0 * max_consecutive_errors, step)

    return staging.composite(init, [inner], bind)


def _step_if_finite(
    patience: float,
    step: staging.Step,
    updates: Updates,
    state: ApplyIfFiniteState,
    params: Params,
    extra: staging.Extra,
) -> tuple[Updates, ApplyIfFiniteState]:
    leaves = [x for x in jax.tree.leaves(updates) if dtypes.is_inexact(x)]
    accept, is_finite, in_a_row, total = _inspect(
        leaves, state.notfinite_count, state.total_notfinite, patience
    )
    result, inner_state = either(
        accept,
        state.inner_state,
        lambda: step(updates, state.inner_state, params, extra),
        lambda: (no_updates(updates), state.inner_state),
    )
    return result, type(state)(in_a_row, is_finite, total, inner_state)


@functools.partial(jax.jit, inline=True)
def _inspect(
    leaves: list[jax.Array], in_a_row: jax.Array, total: jax.Array, patience: float
) -> tuple[jax.Array, ...]:
    is_finite = jnp.array([jnp.isfinite(x).all() for x in leaves], bool).all()
    in_a_row = jnp.where(is_finite, 0, advance_count(in_a_row))
    total = jnp.where(is_finite, total, advance_count(total))
    return is_finite | (in_a_row.astype(float) > patience), is_finite, in_a_row, total
