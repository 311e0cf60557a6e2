"""Accumulating gradients over several calls, and updating once from them all."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from mylib._core import checks, dtypes
from mylib._core.types import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    Scalar,
    Tree,
    Updates,
)
from mylib._engine import Extra, leafwise, shared, wrapper, zeros
from mylib._engine.branching import either, no_updates
from mylib._engine.execution import Step
from mylib._engine.precision import widened
from mylib._engine.slots import advance_count
from mylib._engine.wrappers import in_dtypes_of
from mylib.tree import norm, zeros_like


class MultiStepsState(NamedTuple):
    """The place in the window, the windows done, and the window's gradient so far."""

    mini_step: jax.Array
    gradient_step: jax.Array
    inner_opt_state: OptState
    acc_grads: Updates
    skip_state: Tree = ()


class ShouldSkipUpdateFunction(Protocol):
    """Returns whether `MultiSteps` is to ignore a gradient, and arrays for `skip_state`."""

    def __call__(
        self, updates: Updates, gradient_step: ArrayLike, params: Params
    ) -> tuple[jax.Array, Tree]: ...


def skip_not_finite(
    updates: Updates, gradient_step: ArrayLike, params: Params
) -> tuple[jax.Array, Tree]:
    """Has `MultiSteps` ignore a gradient with a NaN or an infinity, and counts such entries."""
    count = _count_not_finite([x for x in jax.tree.leaves(updates) if dtypes.is_inexact(x)])
    skip = count != 0
    return skip, dict(should_skip=skip, num_not_finite=count)


@functools.partial(jax.jit, inline=True)
def _count_not_finite(leaves: list[jax.Array]) -> jax.Array:
    # In float32, as a large model has more entries than int32 can count.
    counts = [jnp.sum(~jnp.isfinite(x), dtype=jnp.float32) for x in leaves]
    return jnp.array(counts, jnp.float32).sum().astype(jnp.int32)


def skip_large_updates(
    updates: Updates, gradient_step: ArrayLike, params: Params, max_squared_norm: Scalar
) -> tuple[jax.Array, Tree]:
    """Has `MultiSteps` ignore a gradient unless its squared norm is below `max_squared_norm`.

    Give the limit with `functools.partial`.
    """
    checks.non_negative(max_squared_norm=max_squared_norm)
    squared = norm(updates, squared=True)
    skip = ~(squared < max_squared_norm)
    return skip, dict(should_skip=skip, norm_squared=squared)


class _Window(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    acc_grads: Updates


def _multi_steps(
    grad: jax.Array, state: _Window, param: None, *, mean: bool
) -> tuple[jax.Array, dict]:
    if mean:
        weight = 1 / state.count.astype(dtypes.real(grad.dtype))
        grad = weight * grad - weight * state.acc_grads
    total = state.acc_grads + grad
    return total, dict(acc_grads=total)


class MultiSteps:
    """Runs `opt` once in every `k` calls, on the mean of their gradients. Between, it emits zeros.

    `opt` gets the parameters and the extra arguments of the window's last call.

    Args:
      opt: The optimizer. Its schedules count windows, not calls.
      every_k_schedule: `k`, or a function from the number of finished windows to `k`.
      use_grad_mean: False gives `opt` the sum of the gradients.
      should_skip_update_fn: A function such as `skip_not_finite`. A gradient that it rejects does
        not count towards the window.
      accumulator_dtype: The dtype to store the running gradient in. float32 stands for float32 or
        better.

    >>> tx = mylib.MultiSteps(mylib.sgd(1.0), 2)
    >>> first, state = tx.update(1.0, tx.init(0.0))
    >>> float(first), float(tx.update(3.0, state)[0])
    (0.0, -2.0)
    """

    def __init__(
        self,
        opt: GradientTransformation,
        every_k_schedule: int | Callable[[ArrayLike], ArrayLike],
        use_grad_mean: bool = True,
        should_skip_update_fn: ShouldSkipUpdateFunction | None = None,
        accumulator_dtype: DTypeLike = jnp.float32,
    ) -> None:
        checks.transformation("opt", opt)
        if not callable(every_k_schedule):
            checks.positive_integer(every_k_schedule=every_k_schedule)
        if should_skip_update_fn is not None:
            checks.function(should_skip_update_fn=should_skip_update_fn)
        checks.float_dtype(accumulator_dtype=accumulator_dtype)
        is_default = accumulator_dtype is None or jnp.dtype(accumulator_dtype) == jnp.float32
        slots = dict(acc_grads=zeros(None if is_default else accumulator_dtype))
        window = leafwise(_multi_steps, _Window, slots, mean=bool(use_grad_mean))

        def first_report(params: Params) -> Tree:
            if should_skip_update_fn is None:
                return ()
            grads, step = slots["acc_grads"].create(params), jnp.zeros((), jnp.int32)
            return zeros_like(should_skip_update_fn(grads, step, params)[1])

        def first_sum(params: Params) -> Updates:
            return window.init(params).acc_grads

        zero = shared(0, jnp.int32)
        self._opt = opt
        self._tx = wrapper(
            _step,
            MultiStepsState(zero, zero, opt, first_sum, first_report),  # type: ignore[arg-type]
            name="MultiSteps",
            kind="forwards",
            compiled=True,
            add=window,
            inner=opt,
            k=every_k_schedule,
            should_skip=should_skip_update_fn,
        )

    @property
    def inner_opt(self) -> GradientTransformation:
        """The optimizer that is wrapped."""
        return self._opt

    def init(self, params: Params) -> MultiStepsState:
        """The state at the start of the first window."""
        return self._tx.init(params)

    def update(
        self, updates: Updates, state: MultiStepsState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, MultiStepsState]:
        """Takes in one gradient, and runs the optimizer if that completes the window."""
        return self._tx.update(updates, state, params, **extra_args)

    def has_updated(self, state: MultiStepsState) -> jax.Array:
        """Whether the call that returned `state` completed a window."""
        report = state.skip_state if isinstance(state.skip_state, Mapping) else {}
        at_start = jnp.logical_and(state.mini_step == 0, state.gradient_step > 0)
        return at_start & jnp.logical_not(report.get("should_skip", False))

    def gradient_transformation(self) -> GradientTransformationExtraArgs:
        """The same as a pair of functions, which a chain can compile with its other members."""
        if type(self).update is MultiSteps.update:
            return self._tx
        return GradientTransformationExtraArgs(self.init, self.update)  # type: ignore[arg-type]


def _step(
    updates: Updates,
    state: MultiStepsState,
    params: Params,
    extra: Extra,
    *,
    add: Step,
    inner: Step,
    k: Any,
    should_skip: ShouldSkipUpdateFunction | None,
) -> tuple[Updates, MultiStepsState]:
    k = k(state.gradient_step) if callable(k) else k
    checks.scalar("every_k_schedule", k)
    verdict = should_skip(widened(updates), state.gradient_step, params) if should_skip else None
    window = _Window(state.mini_step, state.acc_grads)
    is_last = state.mini_step >= k - 1
    if verdict is not None:
        checks.scalar("should_skip_update_fn", verdict[0])
        is_last = jnp.logical_and(is_last, jnp.logical_not(verdict[0]))
        state = state._replace(skip_state=in_dtypes_of(state.skip_state, verdict[1]))

    def finish() -> tuple[Updates, MultiStepsState]:
        total = add(updates, window, params)[0]
        result, inner_state = inner(total, state.inner_opt_state, params, **extra)
        # Fresh zeros, where a product with 0 would not, keep a NaN inside its own window.
        mini_step, acc_grads = zeros_like(window)
        done = advance_count(state.gradient_step)
        return result, type(state)(mini_step, done, inner_state, acc_grads, state.skip_state)

    def go_on() -> tuple[Updates, MultiStepsState]:
        total, new = add(updates, window, params)
        if verdict is not None:
            new = jax.tree.map(functools.partial(jnp.where, verdict[0]), window, new)
        return no_updates(total), state._replace(mini_step=new.count, acc_grads=new.acc_grads)

    return either(is_last, state, finish, go_on)
