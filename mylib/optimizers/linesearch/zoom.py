"""A search for the strong Wolfe conditions.

Nocedal and Wright, "Numerical Optimization", 2006, algorithms 3.5 and 3.6. The approximate decrease
is from Hager and Zhang, 2005, SIAM Journal on Optimization 16(1).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mylib._core import checks
from mylib._core.types import GradientTransformationExtraArgs, Scalar, Updates
from mylib.optimizers.linesearch._line import (
    Line,
    Outcome,
    choose,
    line_search,
    repeat,
    report,
    shortfall,
)

_NAME = "scale_by_zoom_linesearch"

# After this many trials that all went too far, the scale is wrong, and steps shrink tenfold.
_PATIENCE = 10


class ZoomLinesearchInfo(NamedTuple):
    """The number of trials in the last search, and by how much its last trial missed each test."""

    num_linesearch_steps: jax.Array
    decrease_error: jax.Array
    curvature_error: jax.Array


class ScaleByZoomLinesearchState(NamedTuple):
    """The step size that the search ended on, the new value and gradient, and how it went."""

    learning_rate: jax.Array
    value: jax.Array
    grad: Updates
    info: ZoomLinesearchInfo


class _Trial(NamedTuple):
    step: jax.Array
    value: jax.Array
    slope: jax.Array


class _Bracket(NamedTuple):
    """A good step lies between `low`, the best so far, and `high`, which starts at infinity."""

    low: _Trial
    high: _Trial
    dropped: _Trial  # The end that was last replaced.

    def narrowed(self, trial: _Trial, is_too_far: jax.Array) -> "_Bracket":
        has_turned = trial.slope * jnp.sign(self.high.step - self.low.step) >= 0
        better = choose(
            has_turned, _Bracket(trial, self.low, self.high), _Bracket(trial, self.high, self.low)
        )
        return choose(is_too_far, _Bracket(self.low, trial, self.high), better)

    def step_by_values(self) -> jax.Array:
        """The minimum of a cubic or else a parabola, if well inside, and otherwise the middle."""
        low = self.low
        width, other = self.high.step - low.step, self.dropped.step - low.step
        # Past `low` by x, the model is `low.value + low.slope * x + b * x**2 + c * x**3`.
        bend = ((self.high.value - low.value) / width - low.slope) / width
        other_bend = ((self.dropped.value - low.value) / other - low.slope) / other
        c = (bend - other_bend) / (width - other)
        b = bend - c * width
        cubic = -low.slope / (b + jnp.sqrt(b * b - 3 * c * low.slope)) / width
        parabola = -low.slope / (2 * bend) / width
        share = jnp.where(jnp.abs(parabola - 0.5) < 0.4, parabola, 0.5)
        return low.step + width * jnp.where(jnp.abs(cubic - 0.5) < 0.3, cubic, share)

    def step_by_slopes(self) -> jax.Array:
        """The minimum of the cubic with both ends' values and slopes, kept off the ends."""
        low, high, _ = self
        width = high.step - low.step
        # With the bracket and the first slope scaled to 1, it is `-x + b * x**2 + c * x**3`.
        rise, slope = (high.value - low.value) / (-low.slope * width), high.slope / -low.slope
        b, c = 3 * rise + 2 - slope, slope - 1 - 2 * rise
        cubic, parabola = 1 / (b + jnp.sqrt(b * b + 3 * c)), 0.5 / (rise + 1)
        # Where the objective rises faster than a cubic, the cubic is too hopeful.
        share = jnp.where((rise > 0) & (cubic > parabola), (cubic + parabola) / 2, cubic)
        return low.step + width * jnp.where(share > 0, jnp.clip(share, 0.01, 0.9), 0.3)


class _Tests(NamedTuple):
    slope_rtol: Scalar
    curv_rtol: Scalar
    approx_dec_rtol: Scalar | None
    tol: Scalar

    def errors(self, start: _Trial, trial: _Trial) -> tuple[jax.Array, jax.Array]:
        """By how much a trial misses the test of decrease, and that of curvature."""
        rise = trial.value - start.value
        excess = rise - self.slope_rtol * trial.step * start.slope
        if self.approx_dec_rtol is not None:
            by_slope = trial.slope - (2 * self.slope_rtol - 1) * start.slope
            by_value = rise - self.approx_dec_rtol * jnp.abs(start.value)
            excess = jnp.minimum(excess, jnp.maximum(by_slope, by_value))
        steepness = jnp.abs(trial.slope) - self.curv_rtol * jnp.abs(start.slope)
        return shortfall(excess), shortfall(steepness)


class _Search(NamedTuple):
    bracket: _Bracket
    kept: Outcome
    is_safe: jax.Array  # Whether `kept` decreases the objective enough.
    is_over: jax.Array
    info: ZoomLinesearchInfo


def scale_by_zoom_linesearch(
    max_linesearch_steps: int,
    max_learning_rate: Scalar | None = None,
    tol: Scalar = 0.0,
    increase_factor: Scalar = 2.0,
    slope_rtol: Scalar = 1e-4,
    curv_rtol: Scalar = 0.9,
    approx_dec_rtol: Scalar | None = 1e-6,
    stepsize_precision: Scalar = 1e-5,
    initial_guess_strategy: str = "keep",
    verbose: bool = False,
    *,
    interpolation: str = "values",
) -> GradientTransformationExtraArgs:
    """Scales the updates by a step `t` at which the objective has fallen and flattened enough::

        f(t) <= f(0) + slope_rtol * t * f'(0)
        |f'(t)| <= curv_rtol * |f'(0)|

    It goes last in a chain, where the updates point downhill. `update` needs the parameters, their
    `value` and `grad` (conjugated, if complex), and the objective `value_fn`, which gets whichever
    other extra arguments it names. The extra argument `max_step_size`, if given, caps `t` for this
    search. Derivatives of the results treat `t` as a constant.

    If no trial passes both tests, it takes the lowest that passes the first. Failing that it takes
    the last if that lowered the value, and otherwise no step, with `state.info.decrease_error`
    above `tol`.

    Args:
      max_linesearch_steps: The most trials, each of which costs a value and a gradient.
      max_learning_rate: A cap on the step.
      tol: By how much a step may miss either test.
      increase_factor: How fast the step grows until it has gone too far.
      slope_rtol: The constant of the first test.
      curv_rtol: The constant of the second test.
      approx_dec_rtol: Near a minimum, rounding hides a decrease. So a value that rises by at most
        this share also passes the first test, if `f'(t) <= (2 * slope_rtol - 1) * f'(0)`. None
        allows no such thing.
      stepsize_precision: Settle for the first test once the step is known to within this.
      initial_guess_strategy: The first trial: "keep" for the last step size, or "one".
      verbose: Print a line when a search fails.
      interpolation: What a trial inside the bracket is fitted to: three "values", or the values
        and "slopes" at both ends, which needs fewer trials after a step that is far too long.

    Returns:
      A transformation that scales the updates by the step that it finds.
    """
    largest = np.inf if max_learning_rate is None else max_learning_rate
    checks.positive_integer(max_linesearch_steps=max_linesearch_steps)
    checks.positive(max_learning_rate=largest, increase_factor=increase_factor)
    checks.non_negative(
        tol=tol, slope_rtol=slope_rtol, curv_rtol=curv_rtol, stepsize_precision=stepsize_precision
    )
    if approx_dec_rtol is not None:
        checks.non_negative(approx_dec_rtol=approx_dec_rtol)
    if initial_guess_strategy not in ("keep", "one"):
        raise ValueError(
            f'initial_guess_strategy must be "keep" or "one", but it is {initial_guess_strategy!r}.'
        )
    if interpolation not in ("values", "slopes"):
        raise ValueError(
            f'interpolation must be "values" or "slopes", but it is {interpolation!r}.'
        )
    tests = _Tests(slope_rtol, curv_rtol, approx_dec_rtol, tol)
    flags = initial_guess_strategy == "one", interpolation == "slopes", bool(verbose)
    zoom = _Zoom(tests, max_linesearch_steps, largest, increase_factor, stepsize_precision, *flags)
    return line_search(_NAME, zoom, ScaleByZoomLinesearchState, ZoomLinesearchInfo, keeps_grad=True)


class _Zoom(NamedTuple):
    tests: _Tests
    trials: int
    largest: Scalar
    grow: Scalar
    precision: Scalar
    starts_at_one: bool
    by_slopes: bool
    verbose: bool

    def __call__(self, line: Line, last_step: jax.Array) -> tuple[Outcome, jax.Array, Any]:
        start = _Trial(line.filled(0), line.value, line.slope(line.grad))
        stay = Outcome(start.step, start.value, line.grad)
        guess, largest = (
            1 if self.starts_at_one else last_step,
            jnp.minimum(self.largest, line.limit),
        )

        def attempt(so_far: _Search) -> _Search:
            bracket, count = so_far.bracket, so_far.info.num_linesearch_steps
            low, high, _ = bracket
            further = jnp.minimum(jnp.where(count == 0, guess, self.grow * low.step), largest)
            inner = bracket.step_by_slopes() if self.by_slopes else bracket.step_by_values()
            inner = jnp.where((count >= _PATIENCE) & (low.step == 0), high.step / 10, inner)
            step = line.filled(jnp.where(jnp.isinf(high.step), further, inner))
            value, grad = jax.value_and_grad(line.objective)(line.point(step))
            trial = _Trial(step, line.filled(value), line.slope(grad))
            decrease_error, curvature_error = map(line.filled, self.tests.errors(start, trial))

            decreases = decrease_error <= self.tests.tol
            passes, is_safe = (
                decreases & (curvature_error <= self.tests.tol),
                so_far.is_safe | decreases,
            )
            gains = decreases | (jnp.isfinite(decrease_error) & (value < start.value))
            outcome = choose(gains, Outcome(step, trial.value, grad), stay)
            keeps = passes | ~so_far.is_safe | (decreases & (value <= so_far.kept.value))
            bracket = bracket.narrowed(trial, ~decreases | ((value >= low.value) & (count > 0)))
            is_capped = jnp.isinf(bracket.high.step) & (step >= largest)
            is_pinned = is_safe & (jnp.abs(high.step - low.step) <= self.precision)
            return _Search(
                bracket,
                choose(keeps, outcome, so_far.kept),
                is_safe,
                passes | is_capped | is_pinned | (count + 1 >= self.trials),
                ZoomLinesearchInfo(count + 1, decrease_error, curvature_error),
            )

        far, no = line.filled(jnp.inf), line.filled(False, bool)
        bracket = _Bracket(start, _Trial(far, far, far), start)
        info = ZoomLinesearchInfo(line.filled(0, jnp.int32), far, far)
        first = _Search(bracket, stay._replace(grad=line.spare), no, no, info)
        bracket, outcome, _, _, info = repeat(lambda s: ~s.is_over, attempt, first)
        if self.verbose:
            report(jnp.maximum(*info[1:]) > self.tests.tol, _NAME, line, outcome.step, info)
        # A search that went too far at every trial leaves the next to go on from the shortest.
        overshot = (outcome.step == 0) & jnp.isfinite(bracket.high.value)
        return outcome, jnp.where(overshot, bracket.high.step, outcome.step), info
