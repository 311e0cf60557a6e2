"""Schedules made of others, one after another."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from mylib._core import checks
from mylib._core.types import Scalar, Schedule
from mylib.schedules._common import as_step, steps
from mylib.schedules.curves import (
    constant_schedule,
    cosine_between,
    exponential_decay,
    linear_schedule,
)


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Switches to the next schedule at each boundary. Each counts its own steps from 0.

    >>> up, down = mylib.linear_schedule(0.0, 2.0, 2), mylib.linear_schedule(2.0, 0.0, 2)
    >>> mylib.join_schedules([up, down], [2])(jnp.arange(5)).round(4)
    Array([0., 1., 2., 1., 0.], dtype=float32)
    """
    members, starts = list(schedules), [steps(boundary) for boundary in boundaries]
    if len(members) != len(starts) + 1:
        raise ValueError(
            f"join_schedules needs one boundary between each two schedules, but it got "
            f"{len(members)} schedules and {len(starts)} boundaries."
        )
    checks.schedule(**{f"schedules[{i}]": member for i, member in enumerate(members)})
    checks.finite(**{f"boundaries[{i}]": start for i, start in enumerate(starts)})
    known = [start for start in starts if not isinstance(start, jax.core.Tracer)]
    if any(later < earlier for earlier, later in itertools.pairwise(known)):
        raise ValueError(
            f"boundaries must be in rising order, but they are {starts}. They count steps from "
            "the start of training, and are not the lengths of the schedules."
        )
    return Partial(_joined, members, starts)


def _joined(members: list[Schedule], starts: list[Scalar], count: ArrayLike) -> Scalar:
    step = as_step(count)
    value = members[0](step)
    for start, member in zip(starts, members[1:], strict=True):
        # A schedule that has not begun is asked for its step 0, never for a negative one.
        value = jnp.where(step < start, value, member(jnp.maximum(step, start) - start))
    return value


def warmup_constant_schedule(init_value: Scalar, peak_value: Scalar, warmup_steps: int) -> Schedule:
    """A straight line from `init_value` to `peak_value` over `warmup_steps`, which may be 0."""
    checks.finite(peak_value=peak_value)
    return _after_warmup(init_value, peak_value, warmup_steps, constant_schedule(peak_value))


def warmup_cosine_decay_schedule(
    init_value: Scalar,
    peak_value: Scalar,
    warmup_steps: int,
    decay_steps: int,
    end_value: Scalar = 0.0,
    exponent: Scalar = 1.0,
) -> Schedule:
    """A straight line up to `peak_value`, then half a cosine wave down to `end_value`.

    `decay_steps` is the length of the whole schedule, warm-up included.
    """
    checks.finite(peak_value=peak_value, end_value=end_value)
    checks.finite(warmup_steps=warmup_steps, decay_steps=decay_steps)
    length = decay_steps - warmup_steps
    if not isinstance(length, jax.core.Tracer) and length <= 0:
        raise ValueError(
            f"decay_steps includes the warm-up, so it must be above warmup_steps={warmup_steps}, "
            f"but it is {decay_steps}."
        )
    decay = cosine_between(peak_value, end_value, length, exponent)
    return _after_warmup(init_value, peak_value, warmup_steps, decay)


def warmup_exponential_decay_schedule(
    init_value: Scalar,
    peak_value: Scalar,
    warmup_steps: int,
    transition_steps: int,
    decay_rate: Scalar,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: Scalar | None = None,
) -> Schedule:
    """A straight line up to `peak_value`, then `exponential_decay` from there."""
    checks.finite(peak_value=peak_value)
    decay = exponential_decay(
        peak_value, transition_steps, decay_rate, transition_begin, staircase, end_value
    )
    return _after_warmup(init_value, peak_value, warmup_steps, decay)


def sgdr_schedule(cosine_kwargs: Iterable[Mapping[str, Any]]) -> Schedule:
    """Warm restarts: a `warmup_cosine_decay_schedule` for each dict of arguments, in turn.

    Loshchilov and Hutter, 2016, arXiv:1608.03983.
    """
    cycles = list(cosine_kwargs)
    if not cycles:
        raise ValueError("cosine_kwargs is empty. Give a dict of arguments for each cycle.")
    members = [warmup_cosine_decay_schedule(**cycle) for cycle in cycles]
    return join_schedules(
        members, list(itertools.accumulate(c["decay_steps"] for c in cycles[:-1]))
    )


def _after_warmup(start: Scalar, peak: Scalar, warmup_steps: int, then: Schedule) -> Schedule:
    checks.non_negative(warmup_steps=warmup_steps)
    return join_schedules([linear_schedule(start, peak, warmup_steps), then], [warmup_steps])
