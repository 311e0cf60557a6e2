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
from mylib._engine import staging
from mylib.transforms._wrapping import in_dtypes_of, without_float0
from mylib.transforms.accumulation import ema
from mylib.transforms.functions import stateless
from mylib.transforms.scaling import identity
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

    def init(params: Params) -> OptState:
        return SnapshotState({measure_name: _own(measure(_widened(params)))})

    def record(updates: Updates, state: OptState, params: Params, extra: staging.Extra) -> OptState:
        return in_dtypes_of(state, SnapshotState({measure_name: _own(measure(updates))}))

    return _recorder("snapshot", SnapshotState, init, record)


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

    def measure(updates: Updates, states: Any, params: Params, extra: staging.Extra) -> OptState:
        results = {
            name: staging.call(member, updates, state, params, extra)
            for (name, member), state in zip(members.items(), states, strict=True)
        }
        values = {name: _own(value) for name, (value, _) in results.items()}
        return MonitorState(values, tuple(state for _, state in results.values()))

    def init(params: Params) -> OptState:
        wide = _widened(params)
        states = tuple(member.init(wide) for member in members.values())
        try:
            # A trial gives the state its final structure from the start, as `scan` requires.
            values = zeros_like(measure(wide, states, params, {}).measurements)
        except (TypeError, ValueError, KeyError):  # A measure may need extra arguments.
            values = {}
        return MonitorState(values, states)

    def record(updates: Updates, state: OptState, params: Params, extra: staging.Extra) -> OptState:
        return in_dtypes_of(state, measure(updates, state.measure_states, params, extra))

    return _recorder("monitor", MonitorState, init, record)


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

    def init(params: Params) -> OptState:
        return EmptyState(), average.init(as_floats(params))

    def update(
        updates: Updates, state: OptState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, OptState]:
        value, new_state = average.update(as_floats(updates), state[1])
        return value, (EmptyState(), new_state)

    return GradientTransformationExtraArgs(init, update)


def _as_transformation(name: str, measure: Any) -> GradientTransformation:
    if callable(measure):
        return stateless(lambda updates, params: measure(updates))
    checks.transformation(f"measures[{name!r}], unless it is a function,", measure)
    return measure


def _recorder(
    owner: str, state_type: Any, init: Callable[..., OptState], record: Callable[..., OptState]
) -> GradientTransformationExtraArgs:
    checked = identity()

    def update(
        updates: Updates, state: OptState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, OptState]:
        staging.require_state(owner, state_type, state)
        passed = checked.update(updates, EmptyState(), params)[0]
        return passed, record(_widened(without_float0(updates)), state, params, extra_args)

    return GradientTransformationExtraArgs(init, update)


def _widened(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: dtypes.widen(jnp.asarray(x)) if dtypes.is_inexact(x) else x, tree)


def _own(tree: Tree) -> Tree:
    """Copies, since a measurement may be a parameter itself, and both may be donated."""
    return jax.tree.map(lambda x: jnp.array(x, copy=True) if dtypes.is_numeric(x) else x, tree)
