"""Schedules that pass through given values at given steps."""

import itertools
import operator
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from mylib._core import checks
from mylib._core.types import Scalar, Schedule
from mylib.schedules._common import as_step, blend, cosine_weights, floats, progress, steps


def piecewise_constant_schedule(
    init_value: Scalar, boundaries_and_scales: Mapping[int, Scalar] | None = None
) -> Schedule:
    """Starts at `init_value`, and is multiplied by each scale from that scale's step on.

    >>> mylib.piecewise_constant_schedule(8.0, {1: 0.5, 3: 0.25})(jnp.arange(4))
    Array([8., 4., 4., 1.], dtype=float32)
    """
    boundaries, values = (_table(column) for column in _knots(init_value, boundaries_and_scales))
    return Partial(_stairs, boundaries, values)


def piecewise_interpolate_schedule(
    interpolate_type: str,
    init_value: Scalar,
    boundaries_and_scales: Mapping[int, Scalar] | None = None,
) -> Schedule:
    """Has the values of `piecewise_constant_schedule` at the boundaries, and glides between them.

    `interpolate_type` is "linear", or "cosine" for half a cosine wave.
    """
    if interpolate_type not in ("linear", "cosine"):
        raise ValueError(
            f"interpolate_type must be either 'cosine' or 'linear', but it is {interpolate_type!r}."
        )
    boundaries, values = _knots(init_value, boundaries_and_scales)
    checks.non_negative(boundaries=boundaries)
    return _through(boundaries, values, cosine=interpolate_type == "cosine")


def linear_onecycle_schedule(
    transition_steps: int,
    peak_value: Scalar,
    pct_start: float = 0.3,
    pct_final: float = 0.85,
    div_factor: Scalar = 25.0,
    final_div_factor: Scalar = 1e4,
) -> Schedule:
    """Three straight lines: up to `peak_value`, back to the first value, and down to the last.

    Smith and Topin, 2017, arXiv:1708.07120.

    Args:
      transition_steps: The length of the whole cycle.
      peak_value: The highest value.
      pct_start: The fraction of the cycle at which the peak comes.
      pct_final: The fraction at which the first value is reached again.
      div_factor: The peak over the first value.
      final_div_factor: The first value over the last.
    """
    first, last = _ends("linear", transition_steps, peak_value, div_factor, final_div_factor)
    checks.fraction(pct_start=pct_start, pct_final=pct_final)
    if pct_final < pct_start:
        raise ValueError(f"pct_final must be at least pct_start={pct_start}, not {pct_final}.")
    boundaries = [int(part * transition_steps) for part in (pct_start, pct_final, 1)]
    return _through(boundaries, [first, peak_value, first, last], cosine=False)


def cosine_onecycle_schedule(
    transition_steps: int,
    peak_value: Scalar,
    pct_start: float = 0.3,
    div_factor: Scalar = 25.0,
    final_div_factor: Scalar = 1e4,
) -> Schedule:
    """Half a cosine wave up to `peak_value`, and another down to the last value.

    The arguments are those of `linear_onecycle_schedule`.
    """
    first, last = _ends("cosine", transition_steps, peak_value, div_factor, final_div_factor)
    checks.fraction(pct_start=pct_start)
    boundaries = [int(part * transition_steps) for part in (pct_start, 1)]
    return _through(boundaries, [first, peak_value, last], cosine=True)


def _ends(
    shape: str, length: int, peak: Scalar, rise: Scalar, fall: Scalar
) -> tuple[Scalar, Scalar]:
    checks.positive(**{f"transition_steps of a {shape} onecycle schedule": length})
    checks.positive(div_factor=rise, final_div_factor=fall)
    checks.finite(transition_steps=length, peak_value=peak)
    return peak / rise, peak / rise / fall


def _knots(start: Scalar, scales: Mapping[int, Scalar] | None) -> tuple[list[int], list[Scalar]]:
    """The boundaries in order, and the values: at the start, and then at each boundary."""
    if not isinstance(scales, Mapping | None):
        raise ValueError(
            f"boundaries_and_scales must be a dict from step to scale, not {scales!r}."
        )
    ordered = dict(sorted((scales or {}).items()))
    checks.finite(init_value=start, boundaries=list(ordered))
    checks.non_negative(**{f"The scale at step {step}": x for step, x in ordered.items()})
    return list(ordered), list(itertools.accumulate(ordered.values(), operator.mul, initial=start))


def _table(values: Sequence[Scalar]) -> ArrayLike:
    is_traced = any(isinstance(value, jax.core.Tracer) for value in values)
    return (jnp if is_traced else np).asarray([steps(value) for value in values])


def _through(boundaries: list[int], values: list[Scalar], *, cosine: bool) -> Schedule:
    # A last, level piece stands for all the time after the last boundary.
    knots, heights = _table([0, *boundaries]), _table([*values, values[-1]])
    lengths = np.maximum(np.diff([0, *boundaries], append=0), 1).tolist()
    return Partial(_glide, knots, _table(lengths), heights, cosine)


def _passed(count: ArrayLike, boundaries: jax.Array) -> jax.Array:
    return jnp.searchsorted(boundaries, as_step(count), side="right", method="compare_all")


@jax.jit
def _stairs(boundaries: jax.Array, values: jax.Array, count: ArrayLike) -> jax.Array:
    return floats(values)[0][_passed(count, boundaries)]


@jax.jit
def _glide(
    knots: jax.Array, lengths: jax.Array, heights: jax.Array, cosine: bool, count: ArrayLike
) -> jax.Array:
    piece = _passed(count, knots[1:])
    done, left = progress(count, knots[piece], lengths[piece])
    pairs = zip(cosine_weights(done, left), (left, done), strict=True)
    weight, rest = (jnp.where(cosine, *pair) for pair in pairs)
    return blend(heights[piece], heights[piece + 1], weight, rest, None)
