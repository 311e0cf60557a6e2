"""Running a transformation at some steps only."""

import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from mylib._core import checks, dtypes
from mylib._core.compiler import widen_for_reduction
from mylib._core.types import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    Updates,
)
from mylib._engine import Extra, counter, shared, wrapper
from mylib._engine.branching import either, no_updates
from mylib._engine.execution import Step
from mylib._engine.slots import advance_count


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
        ConditionallyTransformState, False, inner, should_transform_fn, forward_extra_args
    )


def conditionally_mask(
    inner: GradientTransformation,
    should_transform_fn: ConditionFn,
    forward_extra_args: bool = False,
) -> GradientTransformationExtraArgs:
    """As `conditionally_transform`, but emits zeros at the steps where `inner` does not run."""
    return _conditionally(
        ConditionallyMaskState, True, inner, should_transform_fn, forward_extra_args
    )


def _conditionally(
    state_type: Any,
    masks: bool,
    inner: GradientTransformation,
    decide: ConditionFn,
    forward_extra_args: bool,
) -> GradientTransformationExtraArgs:
    checks.transformation("inner", inner)
    checks.function(should_transform_fn=decide)
    state = state_type(step=counter(), inner_state=inner)
    settings: dict[str, Any] = dict(
        inner=inner, decide=decide, masks=masks, sees_extra=bool(forward_extra_args)
    )
    return wrapper(_conditional, state, kind="forwards", **settings)


def _conditional(
    updates: Updates,
    state: OptState,
    params: Params,
    extra: Extra,
    *,
    inner: Step,
    decide: ConditionFn,
    masks: bool,
    sees_extra: bool,
) -> tuple[Updates, OptState]:
    condition: Any = decide(state.step - 1, **extra if sees_extra else {})
    checks.scalar("should_transform_fn", condition)
    result, inner_state = either(
        condition,
        state.inner_state,
        lambda: inner(updates, state.inner_state, params, **extra),
        lambda: (no_updates(updates) if masks else updates, state.inner_state),
    )
    return result, state._replace(inner_state=inner_state)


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
    none: Any = shared(0, jnp.int32)
    state = ApplyIfFiniteState(none, shared(True, bool), none, inner)  # type: ignore[arg-type]
    patience = 1.0 * max_consecutive_errors  # As a float, it fits however large it is.
    return wrapper(
        _apply_if_finite, state, kind="forwards", compiled=True, inner=inner, patience=patience
    )


def _apply_if_finite(
    updates: Updates,
    state: ApplyIfFiniteState,
    params: Params,
    extra: Extra,
    *,
    inner: Step,
    patience: float,
) -> tuple[Updates, ApplyIfFiniteState]:
    leaves = [x for x in jax.tree.leaves(updates) if dtypes.is_inexact(x)]
    accept, is_finite, in_a_row, total = _inspect(
        leaves, state.notfinite_count, state.total_notfinite, patience
    )
    old = state.inner_state
    is_8_bit = any(getattr(x, "dtype", None) in (jnp.int8, jnp.uint8) for x in jax.tree.leaves(old))
    # XLA stores the updates of a branch. A selection stores nothing, but has float state copied.
    if is_8_bit and isinstance(accept, jax.core.Tracer):
        result, new = inner(updates, old, params, **extra)
        result = jax.tree.map(lambda x: jnp.where(accept, x, np.zeros((), x.dtype)), result)
        new = jax.tree.map(functools.partial(jnp.where, accept), new, old)
    else:
        run = functools.partial(inner, updates, old, params, **extra)
        result, new = either(accept, old, run, lambda: (no_updates(updates), old))
    return result, type(state)(in_a_row, is_finite, total, new)


@functools.partial(jax.jit, inline=True)
def _inspect(
    leaves: list[jax.Array], in_a_row: jax.Array, total: jax.Array, patience: float
) -> tuple[jax.Array, ...]:
    is_finite = jnp.array(list(map(_is_finite, leaves)), bool).all()
    in_a_row = jnp.where(is_finite, 0, advance_count(in_a_row))
    total = jnp.where(is_finite, total, advance_count(total))
    return is_finite | (in_a_row.astype(float) > patience), is_finite, in_a_row, total


@jax.jit
def _is_finite(x: jax.Array) -> jax.Array:
    if x.dtype == jnp.float16:
        return jnp.isfinite(x).all()
    # A difference is finite if its entry is. For these dtypes XLA stores the flags of `isfinite`.
    wide = widen_for_reduction(x, use=1)
    return jnp.isfinite(jnp.sum(wide - wide))
