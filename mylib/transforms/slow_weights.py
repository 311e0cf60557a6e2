"""A second copy of the parameters that follows the first: Lookahead and target networks."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mylib._core import checks, dtypes, paths
from mylib._core.types import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    Scalar,
    Updates,
)
from mylib._engine import Extra, shared, wrapper
from mylib._engine.branching import either, no_updates
from mylib._engine.execution import Step
from mylib._engine.precision import has_slow_weights
from mylib._engine.wrappers import member
from mylib.transforms.applying import apply_updates


class LookaheadParams(NamedTuple):
    """The weights to take gradients at, and the weights to evaluate with."""

    fast: Params
    slow: Params

    @classmethod
    def init_synced(cls, params: Params) -> "LookaheadParams":
        """Both from `params`, in separate buffers so that they can be donated."""
        return cls(
            params, jax.tree.map(lambda x: jnp.copy(x) if hasattr(x, "dtype") else x, params)
        )


class LookaheadState(NamedTuple):
    """The fast optimizer's state, and its steps since the two sets of weights last met."""

    fast_state: OptState
    steps_since_sync: jax.Array


def lookahead(
    fast_optimizer: GradientTransformation,
    sync_period: int,
    slow_step_size: Scalar,
    reset_state: bool = False,
) -> GradientTransformationExtraArgs:
    """Every `sync_period` steps, `slow += slow_step_size * (fast - slow)` and then `fast = slow`.

    The parameters and the resulting updates are `LookaheadParams`, while the gradients are those of
    the fast weights alone. With `reset_state`, the fast optimizer starts afresh at each meeting.

    Zhang et al., 2019, arXiv:1907.08610.

    >>> tx = mylib.lookahead(mylib.sgd(1.0), sync_period=2, slow_step_size=0.5)
    >>> params = mylib.LookaheadParams.init_synced(jnp.zeros(()))
    >>> state = tx.init(params)
    >>> for _ in range(3):
    ...     updates, state = tx.update(jnp.ones(()), state, params)
    ...     params = mylib.apply_updates(params, updates)
    >>> float(params.fast), float(params.slow)
    (-2.0, -1.0)
    """
    checks.transformation("fast_optimizer", fast_optimizer)
    checks.positive_integer(sync_period=sync_period)
    checks.finite(slow_step_size=slow_step_size)
    create = member(fast_optimizer).init

    def start(params: Params) -> OptState:
        return create(params.fast if has_slow_weights(params) else params)

    return wrapper(
        _lookahead,
        LookaheadState(start, shared(0, jnp.int32)),  # type: ignore[arg-type]
        kind="reshapes",
        inner=fast_optimizer,
        restart=start if reset_state else None,
        period=sync_period,
        step_size=slow_step_size,
    )


def _lookahead(
    updates: Updates,
    state: LookaheadState,
    params: Params,
    extra: Extra,
    *,
    inner: Step,
    restart: Callable[[Params], OptState] | None,
    period: int,
    step_size: Scalar,
) -> tuple[Updates, LookaheadState]:
    if not has_slow_weights(params):
        raise ValueError(
            f"lookahead needs both sets of weights, but params is a {type(params).__name__}. "
            "Train LookaheadParams.init_synced(params)."
        )
    steps, fast_state = inner(updates, state.fast_state, params.fast, **extra)
    leaves, structure = paths.flatten(steps)
    fasts, slows = (paths.align(structure, p, names=("updates", "params")) for p in params)
    columns = enumerate(zip(leaves, fasts, slows, strict=True))
    moving = {i: leaf for i, leaf in columns if all(map(dtypes.is_inexact, leaf))}
    pairs, meets, count = _meet(moving, state.steps_since_sync, period, step_size)
    changes = [pairs.get(i) or (x, no_updates(x)) for i, x in enumerate(leaves)]
    result = params._make(structure.unflatten(pair[j] for pair in changes) for j in range(2))
    if restart:
        _, fast_state = either(
            meets,
            fast_state,
            lambda: (None, restart(apply_updates(params.fast, result.fast))),
            lambda: (None, fast_state),
        )
    return result, LookaheadState(fast_state, count)


@functools.partial(jax.jit, inline=True)
def _meet(
    leaves: dict[int, tuple[jax.Array, ...]], count: jax.Array, period: int, step_size: Scalar
) -> tuple[dict[int, tuple[jax.Array, jax.Array]], jax.Array, jax.Array]:
    """From each leaf's step, fast weight and slow weight, the changes to those two weights."""
    meets = count >= period - 1

    def changes(*arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
        dtype = dtypes.wide(*(x.dtype for x in arrays))
        step, fast, slow = (dtypes.cast(x, dtype) for x in arrays)
        pull = jnp.asarray(step_size, dtype) * ((fast - slow) + step)
        return jnp.where(meets, (slow - fast) + pull, step), jnp.where(meets, pull, 0)

    return {i: changes(*leaf) for i, leaf in leaves.items()}, meets, jnp.where(meets, 0, count + 1)


def incremental_update(new_tensors: Params, old_tensors: Params, step_size: Scalar) -> Params:
    """Polyak averaging: `step_size * new + (1 - step_size) * old`, leaf by leaf.

    The result has the wider dtype of the two. Keep the average in float32, as half precision
    rounds a small step away.
    """
    checks.finite(step_size=step_size)
    return _combine(new_tensors, old_tensors, dtypes.is_numeric, lambda p: _mix(p, step_size))


@functools.partial(jax.jit, inline=True)
def _mix(pairs: list[tuple[jax.Array, jax.Array]], step_size: Scalar) -> list[jax.Array]:
    def mix(new: jax.Array, old: jax.Array) -> jax.Array:
        dtype = dtypes.wide(new.dtype, old.dtype)
        weight, start = jnp.asarray(step_size, dtype), dtypes.cast(old, dtype)
        mixed = (start - weight * start) + weight * dtypes.cast(new, dtype)
        keeps_dtype = new.dtype == old.dtype and dtypes.is_inexact(old)
        return dtypes.cast(mixed, old.dtype) if keeps_dtype else mixed

    return [mix(*pair) for pair in pairs]


def periodic_update(
    new_tensors: Params, old_tensors: Params, steps: ArrayLike, update_period: int
) -> Params:
    """The new values if `steps` is a multiple of `update_period`, and otherwise the old ones."""
    checks.positive_integer(update_period=update_period)
    is_due = jnp.asarray(steps) % update_period == 0

    def choose(pairs: list[tuple[Any, Any]]) -> list[Any]:
        new, old = ([pair[j] for pair in pairs] for j in range(2))
        return either(is_due, old, lambda: (None, new), lambda: (None, old))[1]

    return _combine(new_tensors, old_tensors, dtypes.is_array, choose)


def _combine(
    new: Params,
    old: Params,
    takes_part: Callable[[Any], bool],
    function: Callable[[list[tuple[Any, Any]]], list[Any]],
) -> Params:
    """`new`, with `function` applied to the list of its leaves that pair up with those of `old`."""
    leaves, structure = paths.flatten(new)
    others = paths.align(structure, old, names=("new_tensors", "old_tensors"))
    pairs = {i: p for i, p in enumerate(zip(leaves, others, strict=True)) if takes_part(p[0])}
    triples = ((i, *pair) for i, pair in pairs.items())
    paths.require_shapes(structure, triples, ("new_tensors", "old_tensors"))
    for i, value in zip(pairs, function(list(pairs.values())), strict=True):
        leaves[i] = value
    return structure.unflatten(leaves)
