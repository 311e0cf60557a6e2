"""Multiplying updates by a number."""

from typing import Any, NamedTuple

import jax

from mylib._core import checks
from mylib._core.types import (
    EmptyState,
    GradientTransformationExtraArgs,
    Scalar,
    ScalarOrSchedule,
    Schedule,
    Updates,
)
from mylib._engine import each, treewise, wrapper
from mylib._engine.branching import no_updates
from mylib._engine.rules import reported


class ScaleByScheduleState(NamedTuple):
    """The number of steps taken."""

    count: jax.Array  # type: ignore[assignment]


def _identity(grads: Updates, state: EmptyState, *_: Any) -> tuple[Updates, EmptyState]:
    return grads, state


def identity() -> GradientTransformationExtraArgs:
    """Passes the updates on as they are."""
    return wrapper(_identity, kind="forwards", compiled=True)


def _set_to_zero(grads: Updates, state: EmptyState, *_: Any) -> tuple[Updates, EmptyState]:
    return no_updates(grads), state


def set_to_zero() -> GradientTransformationExtraArgs:
    """Replaces every update by zero, even one that is NaN."""
    return reported("set_to_zero", wrapper(_set_to_zero, kind="forwards", compiled=True))


def _times(x: jax.Array, *, factor: jax.Array) -> jax.Array:
    return factor * x


def _scale(
    grads: list[jax.Array], state: tuple, params: list[None], *, factor: jax.Array, negate: bool
) -> tuple[list[jax.Array], dict]:
    return each(_times, grads, factor=-factor if negate else factor), {}


def scale(step_size: Scalar) -> GradientTransformationExtraArgs:
    """Multiplies the updates by `step_size`."""
    checks.finite(step_size=step_size)
    return treewise(_scale, factor=step_size, negate=False)


def scale_by_schedule(step_size_fn: Schedule) -> GradientTransformationExtraArgs:
    """Multiplies the updates by `step_size_fn(step)`. The first step is 0."""
    checks.schedule(step_size_fn=step_size_fn)
    return scale_by_learning_rate(step_size_fn, flip_sign=False)


def scale_by_learning_rate(
    learning_rate: ScalarOrSchedule | None = None, *, flip_sign: bool = True
) -> GradientTransformationExtraArgs:
    """Multiplies the updates by `-learning_rate`, which turns a gradient into a step downhill.

    Args:
      learning_rate: A number or a schedule. With None, the updates pass unchanged.
      flip_sign: False leaves out the minus sign.
    """
    if learning_rate is None:
        return identity()
    checks.finite_or_schedule(learning_rate=learning_rate)
    state_type = ScaleByScheduleState if callable(learning_rate) else EmptyState
    return treewise(_scale, state_type, factor=learning_rate, negate=bool(flip_sign))
