"""Backtracking. Nocedal and Wright, "Numerical Optimization", 2006, algorithm 3.1."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mylib._core import checks
from mylib._core.types import GradientTransformationExtraArgs, Scalar, Updates
from mylib.optimizers.linesearch._line import (
    Line,
    Outcome,
    branch,
    choose,
    line_search,
    repeat,
    report,
    shortfall,
)

_NAME = "scale_by_backtracking_linesearch"


class BacktrackingLinesearchInfo(NamedTuple):
    """The number of trials in the last search, and by how much its last trial fell short."""

    num_linesearch_steps: jax.Array
    decrease_error: jax.Array


class ScaleByBacktrackingLinesearchState(NamedTuple):
    """The last step size tried, the new value and (if stored) gradient, and how the search went."""

    learning_rate: jax.Array
    value: jax.Array
    grad: Updates | None
    info: BacktrackingLinesearchInfo


def scale_by_backtracking_linesearch(
    max_backtracking_steps: int,
    slope_rtol: Scalar = 1e-4,
    decrease_factor: Scalar = 0.8,
    increase_factor: Scalar = 1.5,
    max_learning_rate: Scalar = 1.0,
    atol: Scalar = 0.0,
    rtol: Scalar = 0.0,
    store_grad: bool = False,
    verbose: bool = False,
) -> GradientTransformationExtraArgs:
    """Shrinks a step `t` along the updates until Armijo's condition holds::

        f(t) <= f(0) + slope_rtol * t * f'(0) + atol + rtol * |f(0)|

    It goes last in a chain, and `update` takes the arguments that `scale_by_zoom_linesearch`
    describes. If no trial passes, `state.info.decrease_error` is above `atol`. It then takes the
    last trial if that lowered the value, and otherwise no step. The next search goes on from that
    trial's size, or starts afresh if its value was not finite.

    Args:
      max_backtracking_steps: The most times that the step shrinks.
      slope_rtol: The share of the decrease promised by the slope that a step must achieve.
      decrease_factor: What the step is multiplied by after a failed trial.
      increase_factor: The first trial is this times the last step size.
      max_learning_rate: A cap on the first trial.
      atol: An absolute allowance on the value.
      rtol: A relative allowance on the value.
      store_grad: Keep the gradient at the new point, for `value_and_grad_from_state`.
      verbose: Print a line when a search fails.

    Returns:
      A transformation that scales the updates by the step that it finds.
    """
    checks.non_negative(max_backtracking_steps=max_backtracking_steps, atol=atol, rtol=rtol)
    checks.positive(increase_factor=increase_factor, max_learning_rate=max_learning_rate)
    checks.fraction(slope_rtol=slope_rtol, decrease_factor=decrease_factor)
    sizes = decrease_factor, increase_factor, max_learning_rate
    search = _Backtracking(max_backtracking_steps, slope_rtol, *sizes, atol, rtol, bool(verbose))
    types = ScaleByBacktrackingLinesearchState, BacktrackingLinesearchInfo
    return line_search(_NAME, search, *types, keeps_grad=bool(store_grad))


class _Backtracking(NamedTuple):
    retries: int
    slope_rtol: Scalar
    shrink: Scalar
    grow: Scalar
    largest: Scalar
    atol: Scalar
    rtol: Scalar
    verbose: bool

    def __call__(self, line: Line, last_step: jax.Array) -> tuple[Outcome, jax.Array, Any]:
        slope, ceiling = line.slope(line.grad), line.value + self.rtol * jnp.abs(line.value)
        first = jnp.minimum(self.grow * last_step, jnp.minimum(self.largest, line.limit))
        keeps_grad = line.spare is not None
        stay = Outcome(line.filled(0), line.value, line.grad if keeps_grad else None)

        def goes_on(info: BacktrackingLinesearchInfo) -> jax.Array:
            count = info.num_linesearch_steps
            return (count == 0) | ((count <= self.retries) & (info.decrease_error > self.atol))

        def attempt(carry: tuple[Outcome, jax.Array, Any]) -> tuple[Outcome, jax.Array, Any]:
            last, step, (count, _) = carry
            step = line.filled(jnp.where(count == 0, first, self.shrink * step))
            point = line.point(step)
            value, pullback = (
                jax.vjp(line.objective, point) if keeps_grad else (line.objective(point), None)
            )
            error = line.filled(shortfall(value - ceiling - self.slope_rtol * step * slope))
            info = BacktrackingLinesearchInfo(count + 1, error)

            def settle() -> Outcome:
                grad = pullback and pullback(jnp.ones_like(value))[0]
                gains = (error <= self.atol) | (jnp.isfinite(error) & (value < line.value))
                return choose(gains, Outcome(step, line.filled(value), grad), stay)

            # Only the last trial pays for a gradient.
            return (
                branch(goes_on(info), lambda: jax.tree.map(jnp.zeros_like, last), settle),
                step,
                info,
            )

        info = BacktrackingLinesearchInfo(line.filled(0, jnp.int32), line.filled(jnp.inf))
        start = stay._replace(grad=line.spare), stay.step, info
        outcome, step, info = repeat(lambda carry: goes_on(carry[2]), attempt, start)
        if self.verbose:
            report(info.decrease_error > self.atol, _NAME, line, outcome.step, info)
        return outcome, jnp.where(jnp.isfinite(info.decrease_error), step, 0), info
