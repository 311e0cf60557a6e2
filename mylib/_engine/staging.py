"""Splits an update in two, so that a whole chain runs as one compiled call.

*Binding* runs in Python: it calls the user's schedules and masks, and returns a `Step`. The step is
a pytree of numbers and pure functions, and runs under `jit`. Gradients are widened before the first
step of a chain, or by it, and rounded after the last, so a step works in float32 or better. It sees
None in place of each leaf that is to be left alone.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from mylib._core import dtypes, meshes, paths
from mylib._core.types import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    TransformInitFn,
    Updates,
)

Extra: TypeAlias = dict[str, Any]
Step: TypeAlias = Callable[[Updates, OptState, Params, Extra], tuple[Updates, OptState]]
BindMember: TypeAlias = Callable[[GradientTransformation, Updates, OptState], Step]


@dataclasses.dataclass(frozen=True, eq=False)
class StagedUpdate:
    """An `update` function that lets a chain take its step without running it."""

    bind: Callable[[Updates, OptState], Step]
    reads: frozenset[str] = frozenset()  # The extra arguments that the step wants.
    keeps_wide: bool = False  # Whether the updates would lose their meaning in half precision.
    takes_half: bool = False  # Whether the step widens half-precision gradients itself.

    def __call__(
        self, updates: Updates, state: OptState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, OptState]:
        step = self.bind(updates, state)
        grads, structure = paths.flatten(updates)
        if _has_slow_weights(params) and not _has_slow_weights(updates):
            params = params.fast
        if params is not None:
            # A parameter with no gradient may be anything, such as a function, which `jit` rejects.
            leaves = paths.align(structure, params, names=("updates", "params"))
            pairs = zip(grads, leaves, strict=True)
            params = structure.unflatten([None if g is None else p for g, p in pairs])
        extra = {name: value for name, value in extra_args.items() if name in self.reads}
        return _run(step, updates, state, params, extra, self.keeps_wide, self.takes_half)


def _has_slow_weights(tree: Any) -> bool:
    """Whether a tree is `lookahead`'s pair, whose gradients are for the fast weights alone."""
    return getattr(tree, "_fields", None) == ("fast", "slow")


def composite(
    init: TransformInitFn,
    members: Collection[GradientTransformation],
    bind: Callable[[Updates, OptState, BindMember], Step],
    reads: Iterable[str] = (),
    entry: GradientTransformation | None = None,
) -> GradientTransformationExtraArgs:
    """A transformation made of others. `bind` builds its step from theirs.

    `reads` names the extra arguments that the step itself wants, which must be trees of arrays.
    `entry` is the member that gets the gradients, if nothing else does.
    If a member comes from elsewhere, it may not be traceable, and all are called one by one.
    """
    staged = [member.update for member in members if isinstance(member.update, StagedUpdate)]
    if len(staged) == len(members):
        bind_staged = functools.partial(bind, bind_member=_staged_step)  # type: ignore[call-arg]
        wanted = frozenset(reads).union(*(update.reads for update in staged))
        keeps_wide = any(update.keeps_wide for update in staged)
        takes_half = any(update.takes_half for update in staged if entry and update is entry.update)
        whole = StagedUpdate(bind_staged, wanted, keeps_wide, takes_half)
        return GradientTransformationExtraArgs(init, whole)

    def update(
        updates: Updates, state: OptState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, OptState]:
        return bind(updates, state, _direct_step)(updates, state, params, extra_args)

    return GradientTransformationExtraArgs(init, update)


def call(
    tx: GradientTransformation, updates: Updates, state: OptState, params: Params, extra: Extra
) -> tuple[Updates, OptState]:
    """Calls `tx.update` with those extra arguments that its signature takes."""
    if extra:
        accepted = inspect.signature(tx.update).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
            extra = {name: value for name, value in extra.items() if name in accepted}
    return tx.update(updates, state, params, **extra)


def wrong_state(owner: str, expected: str, state: OptState) -> ValueError:
    """The error for a state that `init` did not make."""
    length = f" of length {len(state)}" if type(state) in (tuple, list) else ""
    return ValueError(
        f"{owner}: state must be {expected}, but it is a {type(state).__name__}{length}. Call "
        "update(grads, state, params), in that order, with the state from this optimizer's init."
    )


def require_state(owner: str, state_type: Any, state: OptState) -> None:
    """Requires the fields of `state_type`. Another library's class with those fields will do."""
    if getattr(state, "_fields", None) == state_type._fields:
        return
    if state_type._fields or jax.tree.leaves(state):
        raise wrong_state(owner, f"a {state_type.__name__}", state)


def _staged_step(member: GradientTransformation, updates: Updates, state: OptState) -> Step:
    assert isinstance(member.update, StagedUpdate)
    return member.update.bind(updates, state)


def _direct_step(member: GradientTransformation, updates: Updates, state: OptState) -> Step:
    return functools.partial(call, member)


@functools.partial(jax.jit, inline=True, static_argnums=(5, 6))
def _run(
    step: Step,
    updates: Updates,
    state: OptState,
    params: Params,
    extra: Extra,
    keeps_wide: bool,
    takes_half: bool,
) -> tuple[Updates, OptState]:
    grads, structure = paths.flatten(updates)
    leaves = [None] * len(grads) if params is None else structure.flatten_up_to(params)
    pairs = list(zip(grads, leaves, strict=True))
    for index, (grad, param) in enumerate(pairs):
        if problem := _mismatch(grad, param):
            raise ValueError(f"The gradient at {paths.place(structure, index)} {problem}")
    results = [_result_dtype(grad, param) for grad, param in pairs]
    if keeps_wide:
        results = [None if dtype is None else dtypes.wide(dtype) for dtype in results]
    widened = [
        None if dtype is None else _widened(grad, dtypes.wide(dtype), takes_half)
        for grad, dtype in zip(grads, results, strict=True)
    ]
    inputs = structure.unflatten(widened), state
    # A real scalar times a complex leaf is meant, even where the user asks for strict promotion.
    with jax.numpy_dtype_promotion("standard"):
        updates, state = meshes.with_auto_axes(_call, step, *inputs, params, extra, like=inputs)
    finished = [
        _no_change(*pair) if update is None or dtype is None else dtypes.cast(update, dtype)
        for update, dtype, pair in zip(
            structure.flatten_up_to(updates), results, pairs, strict=True
        )
    ]
    return structure.unflatten(finished), state


def _widened(grad: jax.Array, dtype: np.dtype, takes_half: bool) -> jax.Array:
    is_left = takes_half and dtypes.is_half(grad) and dtype == np.float32
    return grad if is_left else dtypes.cast(grad, dtype)


def _call(step: Step, *args: Any) -> tuple[Updates, OptState]:
    return step(*args)


def _mismatch(grad: jax.Array | None, param: Any) -> str | None:
    if grad is None or param is None:
        return None
    if not dtypes.is_array(param):
        return f"is an array, but params has a {type(param).__name__} there. Pass matching trees."
    if grad.shape != param.shape:
        return (
            f"has shape {grad.shape}, but the parameter has shape {param.shape}. "
            "Pass the parameters that the gradient was taken for."
        )
    if dtypes.is_inexact(param) and jnp.iscomplexobj(grad) and not jnp.iscomplexobj(param):
        return "is complex, but the parameter is real. Pass the gradient's real part."
    return None


def _result_dtype(grad: jax.Array | None, param: jax.Array | None) -> np.dtype | None:
    """The dtype of a leaf's update, or None if the leaf is to be left alone."""
    if grad is None or not dtypes.is_numeric(grad):
        return None
    if param is None:
        return grad.dtype if dtypes.is_inexact(grad) else np.dtype(np.float32)
    if not dtypes.is_inexact(param):
        return None
    if grad.weak_type or not dtypes.is_inexact(grad):
        return param.dtype
    return dtypes.promoted(grad.dtype, param.dtype)


def _no_change(grad: jax.Array | None, param: jax.Array | None) -> jax.Array | None:
    """An update that any library's `apply_updates` can add, which a `float0` one is not."""
    if grad is None:
        return None
    if param is None:
        return jnp.zeros(grad.shape, jnp.int32)
    return jnp.zeros_like(param) if dtypes.is_numeric(param) else grad
