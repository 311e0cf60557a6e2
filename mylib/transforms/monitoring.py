"""Recording measurements of the updates in the state, from any place in a chain."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from mylib._core import checks, dtypes
from mylib._core.types import (
    EmptyState,
    GradientTransformation,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    Scalar,
    Tree,
    Updates,
)
from mylib._engine import Extra, wrapper
from mylib._engine.execution import Step
from mylib._engine.precision import widened
from mylib._engine.wrappers import call, in_dtypes_of, member
from mylib.transforms.accumulation import ema
from mylib.transforms.functions import stateless
from mylib.tree import zeros_like


class SnapshotState(NamedTuple):
    """The last measurement, under its name."""

    measurement: dict[str, Tree]


def snapshot(
    measure_name: str, measure: Callable[[Updates], Tree]
) -> GradientTransformationExtraArgs:
    """Passes the updates on, and keeps `measure(updates)` in the state.

    `measure` gets them in float32 or better. The first state holds `measure(params)`.

    >>> tx = mylib.chain(mylib.snapshot("norm", mylib.global_norm), mylib.sgd(0.1))
    >>> grads = jnp.array([3.0, 4.0])
    >>> tx.update(grads, tx.init(grads))[1][0].measurement
    {'norm': Array(5., dtype=float32)}
    """
    checks.function(measure=measure)

    def record(updates: Updates, *_: Any) -> SnapshotState:
        return SnapshotState({measure_name: _own(measure(updates))})

    state = SnapshotState(lambda params: record(widened(params)).measurement)  # type: ignore[arg-type]
    return wrapper(_recorded, state, name="snapshot", kind="forwards", record=record)


class MonitorState(NamedTuple):
    """The last measurements by name, and the state of each measure."""

    measurements: dict[str, Tree]
    measure_states: tuple[OptState, ...]


def monitor(
    measures: Mapping[str, GradientTransformation | Callable[[Updates], Tree]],
) -> GradientTransformationExtraArgs:
    """Passes the updates on, and keeps several measurements of them in the state.

    A measure is a function of the updates, or a transformation whose result is the measurement,
    such as `measure_with_ema`. It gets them in float32 or better. Until the first step, the
    measurements are zeros.
    """
    if not isinstance(measures, Mapping):
        raise ValueError(f"measures must be a dict from name to measure, but it is {measures!r}.")
    members = {name: _as_transformation(name, measure) for name, measure in measures.items()}

    def record(updates: Updates, state: MonitorState, params: Params, extra: Extra) -> MonitorState:
        results = {
            name: call(tx, updates, own, params, extra)
            for (name, tx), own in zip(members.items(), state.measure_states, strict=True)
        }
        values = {name: _own(value) for name, (value, _) in results.items()}
        return MonitorState(values, tuple(own for _, own in results.values()))

    def first_states(params: Params) -> tuple[OptState, ...]:
        return tuple(tx.init(widened(params)) for tx in members.values())

    def first_values(params: Params) -> dict[str, Tree]:
        # A trial gives the state its final structure from the start, as `scan` requires.
        try:
            trial = record(widened(params), MonitorState({}, first_states(params)), params, {})
        except (TypeError, ValueError, KeyError):  # A measure may need extra arguments.
            return {}
        return zeros_like(trial.measurements)

    state = MonitorState(first_values, first_states)  # type: ignore[arg-type]
    return wrapper(_recorded, state, name="monitor", kind="forwards", record=record)


def measure_with_ema(
    measure: Callable[[Updates], Tree],
    decay: Scalar,
    debias: bool = True,
    accumulator_dtype: DTypeLike | None = None,
) -> GradientTransformationExtraArgs:
    """A measure for `monitor`: the `ema` of `measure(updates)`."""
    checks.function(measure=measure)
    average = ema(decay, debias, accumulator_dtype)

    def as_floats(tree: Tree) -> Tree:
        # A count is averaged too, where `ema` would leave an integer alone.
        return jax.tree.map(lambda x: dtypes.widen(jnp.asarray(x)), measure(tree))

    state = EmptyState(), lambda params: average.init(as_floats(params))
    return wrapper(_measure_with_ema, state, kind="reshapes", measure=as_floats, average=average)


def _measure_with_ema(
    updates: Updates, state: OptState, *_: Any, measure: Callable[[Updates], Tree], average: Step
) -> tuple[Tree, OptState]:
    value, new = average(measure(updates), state[1])
    return value, (state[0], new)


def _as_transformation(name: str, measure: Any) -> GradientTransformation:
    if callable(measure):
        return stateless(lambda updates, params: measure(updates))
    checks.transformation(f"measures[{name!r}], unless it is a function,", measure)
    return member(measure)


def _recorded(
    updates: Updates, state: OptState, params: Params, extra: Extra, *, record: Callable[..., Any]
) -> tuple[Updates, OptState]:
    return updates, in_dtypes_of(state, record(widened(updates), state, params, extra))


def _own(tree: Tree) -> Tree:
    """Copies, since a measurement may be a parameter itself, and both may be donated."""
    return jax.tree.map(lambda x: jnp.array(x, copy=True) if dtypes.is_numeric(x) else x, tree)
