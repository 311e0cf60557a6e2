"""Adafactor. Shazeer and Stern, 2018, arXiv:1804.04235."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import DTypeLike

from mylib import transforms
from mylib._core import checks
from mylib._core.compiler import computed_once
from mylib._core.moments import abs_square, decay_at, ema, ema_of_square, root, saturated
from mylib._core.types import (
    GradientTransformationExtraArgs,
    MaskOrFn,
    Scalar,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import derived, leafwise
from mylib.transforms import add_decayed_weights, chain, scale, scale_by_learning_rate

# Gradients saturate at 2.8e14 in float32, so that the squares of 2**32 of them can be summed.
HEADROOM = 16


class FactoredState(NamedTuple):
    """The number of steps taken, and the average squared gradient: as two factors, or whole in `v`.

    The fields that a leaf does not use hold a single zero.
    """

    count: jax.Array  # type: ignore[assignment]
    v_row: Updates
    v_col: Updates
    v: Updates


def _factored_axes(shape: tuple[int, ...]) -> list[int]:
    """The axes that `v_row` and `v_col` average over: the longest, and the next longest."""
    return sorted(range(len(shape)), key=lambda axis: shape[axis])[:-3:-1]


def _scale_by_factored_rms(
    grad: jax.Array, state: FactoredState, param: None, *, weight: jax.Array, epsilon: jax.Array
) -> tuple[jax.Array, dict]:
    grad, decay = saturated(grad, HEADROOM), decay_at(weight, None)
    slots = dict(v_row=state.v_row, v_col=state.v_col, v=state.v)
    if state.v.shape == grad.shape:
        v = ema_of_square(state.v, grad, decay) + weight * epsilon
        return grad / root(v), slots | dict(v=v)
    axes = _factored_axes(grad.shape)
    if [state.v_row.shape, state.v_col.shape] != [
        grad.shape[:a] + grad.shape[a + 1 :] for a in axes
    ]:
        raise ValueError(
            f"scale_by_factored_rms: the state was not made for a gradient of shape {grad.shape}. "
            "Call init with the parameters that are being trained."
        )
    for name, axis in zip(("v_row", "v_col"), axes, strict=True):
        slots[name] = ema(slots[name], jnp.mean(abs_square(grad), axis) + epsilon, decay)
    by_row, by_column = map(jnp.expand_dims, (slots["v_row"], slots["v_col"]), axes)
    rows, columns = root(by_row), root(by_column)
    # In this order each product is bounded, even beside a row or a column of zeros.
    overall = computed_once(root(jnp.mean(by_row, axes[1], keepdims=True)))
    return grad * computed_once(1 / rows) * overall * computed_once(1 / columns), slots


def _power_weight(step: jax.Array, exponent: Scalar) -> jax.Array:
    return (jnp.maximum(step, 0).astype(float) + 1) ** -exponent


def _power_decay(step: jax.Array, exponent: Scalar) -> jax.Array:
    return 1 - _power_weight(step, exponent)


def _weight(decay_fn: Callable | None, rate: Scalar, offset: int, count: jax.Array) -> Scalar:
    if decay_fn is None:  # Going through the decay would round a small weight.
        return _power_weight(count - offset, rate)
    return 1 - decay_fn(count - offset, rate)


def scale_by_factored_rms(
    factored: bool = True,
    decay_rate: Scalar = 0.8,
    step_offset: int = 0,
    min_dim_size_to_factor: int = 128,
    epsilon: Scalar = 1e-30,
    decay_rate_fn: Callable[[jax.Array, Scalar], Scalar] = _power_decay,
) -> GradientTransformationExtraArgs:
    """Divides by the root of a running average of `|g|**2 + epsilon`, kept as rows and columns.

    For a matrix, the average at `[i, j]` is taken to be `row[i] * column[j] / mean(row)`. A leaf
    with more axes is a stack of matrices, on its two longest.

    Args:
      factored: False keeps the whole average for every leaf.
      decay_rate: At step `t`, counted from 1, the average decays by `1 - t**-decay_rate`.
      step_offset: Restarts that schedule at this step, for fine-tuning. Before it the decay is 0.
      min_dim_size_to_factor: A leaf is factored if two of its axes are at least this long.
      epsilon: Added to each squared gradient.
      decay_rate_fn: Another schedule for the decay: a function of the step less its offset,
        counted from 0, and of `decay_rate`.
    """
    checks.non_negative(
        decay_rate=decay_rate, min_dim_size_to_factor=min_dim_size_to_factor, epsilon=epsilon
    )
    checks.finite(step_offset=step_offset)
    checks.schedule(decay_rate_fn=decay_rate_fn)

    own = None if decay_rate_fn is _power_decay else decay_rate_fn

    def start(field: str, param: jax.Array) -> jax.Array:
        axes = dict(zip(("v_row", "v_col"), _factored_axes(param.shape), strict=False))
        splits = factored and param.ndim >= 2 and param.size > 0
        if not (splits and param.shape[axes["v_col"]] >= min_dim_size_to_factor):
            axes = {"v": ()}  # type: ignore[dict-item]
        if field in axes:
            return jnp.zeros_like(param.real.sum(axes[field]))
        return jnp.zeros(1, param.real.dtype)

    slots = {name: derived(functools.partial(start, name)) for name in ("v_row", "v_col", "v")}
    return leafwise(
        _scale_by_factored_rms,
        FactoredState,
        slots,
        weight=Partial(_weight, own, decay_rate, step_offset),
        epsilon=epsilon,
    )


def adafactor(
    learning_rate: ScalarOrSchedule | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: Scalar = 0.8,
    decay_offset: int = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Scalar | None = 1.0,
    momentum: Scalar | None = None,
    dtype_momentum: DTypeLike | None = jnp.float32,
    weight_decay_rate: ScalarOrSchedule | None = None,
    eps: Scalar = 1e-30,
    factored: bool = True,
    weight_decay_mask: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """Adafactor, whose state for an `m` by `n` matrix is `m + n` numbers.

    It starts with `scale_by_factored_rms`. The other stages follow in the order below, and None or
    False leaves one out.

    Args:
      clipping_threshold: The most that the root mean square of a leaf's update may be.
      learning_rate: A number or a schedule. The paper takes `min(0.01, t**-0.5)`.
      multiply_by_parameter_scale: Make each step relative to its parameter's root mean square.
      momentum: The decay of an average of the updates, stored in `dtype_momentum`.
      weight_decay_rate: The share of each parameter to take off at each step, whatever the
        learning rate, where `weight_decay_mask` is true.

    >>> state = mylib.adafactor(0.01).init(jnp.ones((256, 1024)))[0]
    >>> state.v_row.shape, state.v_col.shape
    ((256,), (1024,))
    """
    stages = [
        scale_by_factored_rms(factored, decay_rate, decay_offset, min_dim_size_to_factor, eps)
    ]
    if clipping_threshold is not None:
        stages.append(transforms.clip_by_block_rms(clipping_threshold))
    if learning_rate is not None:
        stages.append(scale_by_learning_rate(learning_rate, flip_sign=False))
    if multiply_by_parameter_scale:
        stages.append(transforms.scale_by_param_block_rms())
    if momentum is not None:
        stages.append(transforms.ema(momentum, debias=False, accumulator_dtype=dtype_momentum))
    if weight_decay_rate is not None:
        stages.append(add_decayed_weights(weight_decay_rate, weight_decay_mask))
    return chain(*stages, scale(-1.0))
