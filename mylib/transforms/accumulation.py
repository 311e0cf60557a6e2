"""Summing updates over time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from mylib._core import checks, moments
from mylib._core.types import GradientTransformationExtraArgs, Scalar, Updates
from mylib._engine import average, each, leafwise, treewise, zeros


class TraceState(NamedTuple):
    """The momentum."""

    trace: Updates


def _trace(
    grad: jax.Array, state: TraceState, param: None, *, decay: jax.Array, nesterov: bool
) -> tuple[jax.Array, dict]:
    momentum = grad + decay * state.trace
    return grad + decay * momentum if nesterov else momentum, dict(trace=momentum)


def trace(
    decay: Scalar, nesterov: bool = False, accumulator_dtype: DTypeLike | None = None
) -> GradientTransformationExtraArgs:
    """Momentum: `m = g + decay * m`.

    Sutskever et al., 2013, "On the importance of initialization and momentum in deep learning".

    Args:
      decay: How much of the momentum each step keeps.
      nesterov: Emit `g + decay * m` in place of `m`.
      accumulator_dtype: The dtype to store `m` in. By default it is float32 or better.
    """
    checks.finite(decay=decay)
    checks.float_dtype(accumulator_dtype=accumulator_dtype)
    slots = dict(trace=zeros(accumulator_dtype))
    return leafwise(_trace, TraceState, slots, decay=decay, nesterov=bool(nesterov))


class EmaState(NamedTuple):
    """The number of steps taken, and the average before its bias is removed."""

    count: jax.Array  # type: ignore[assignment]
    ema: Updates


def _ema(
    grad: jax.Array, state: EmaState, param: None, *, decay: moments.Decay, debias: bool
) -> tuple[jax.Array, dict]:
    mean = moments.ema(state.ema, grad, decay)
    return mean * decay.debias if debias else mean, dict(ema=mean)


def ema(
    decay: Scalar, debias: bool = True, accumulator_dtype: DTypeLike | None = None
) -> GradientTransformationExtraArgs:
    """The exponential moving average of the updates: `m = decay * m + (1 - decay) * g`.

    Args:
      decay: How much of the average each step keeps.
      debias: Emit `m / (1 - decay**t)`, which makes up for `m` starting at zero.
      accumulator_dtype: The dtype to store `m` in. By default it is float32 or better.
    """
    (checks.below_one if debias else checks.fraction)(decay=decay)
    checks.float_dtype(accumulator_dtype=accumulator_dtype)
    slots = dict(ema=zeros(accumulator_dtype))
    return leafwise(_ema, EmaState, slots, decay=average(decay), debias=bool(debias))


class ApplyEvery(NamedTuple):
    """The position in the window, and the sum of the window's updates so far."""

    count: jax.Array  # type: ignore[assignment]
    grad_acc: Updates


def _accumulate(
    grad: jax.Array, total: jax.Array, *, is_first: jax.Array, is_last: jax.Array
) -> tuple[jax.Array, jax.Array]:
    # Selecting, where a product with 0 would not, keeps a NaN inside its own window.
    total = jnp.where(is_first, 0, total) + grad
    return jnp.where(is_last, total, 0), total


def _apply_every(
    grads: list[jax.Array], state: ApplyEvery, params: list[None], *, k: jax.Array
) -> tuple[list[jax.Array], dict]:
    is_last = state.count >= k
    pairs = each(_accumulate, grads, state.grad_acc, is_first=state.count == 1, is_last=is_last)
    count = jnp.where(is_last, 0, state.count)
    return [update for update, _ in pairs], dict(count=count, grad_acc=[acc for _, acc in pairs])


def apply_every(k: int = 1) -> GradientTransformationExtraArgs:
    """Emits the sum of the last `k` updates at every `k`-th step, and zeros in between."""
    checks.positive_integer(k=k)
    return treewise(_apply_every, ApplyEvery, dict(grad_acc=zeros()), k=k)
