"""Resilient backpropagation. Riedmiller and Braun, 1993; this is Igel and Hüsken's iRprop-."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mylib._core import checks
from mylib._core.types import GradientTransformationExtraArgs, Scalar, Updates
from mylib._engine import filled, leafwise, zeros
from mylib.transforms import chain, scale


class ScaleByRpropState(NamedTuple):
    """Each entry's step size, and the last update."""

    step_sizes: Updates
    prev_updates: Updates


def _scale_by_rprop(
    grad: jax.Array,
    state: ScaleByRpropState,
    param: None,
    *,
    eta_minus: jax.Array,
    eta_plus: jax.Array,
    min_step_size: jax.Array,
    max_step_size: jax.Array,
) -> tuple[jax.Array, dict]:
    # A negative learning rate lives on as the sign of the step sizes.
    sizes, sense = state.step_sizes, jnp.where(state.step_sizes < 0, -1.0, 1.0)
    direction = jnp.sign(grad)
    agreement = sense * (direction * jnp.conj(state.prev_updates)).real
    adapted = jnp.abs(sizes) * jnp.where(agreement > 0, eta_plus, eta_minus)
    sizes = jnp.where(
        agreement == 0, sizes, sense * jnp.clip(adapted, min_step_size, max_step_size)
    )
    update = jnp.where(agreement < 0, 0, sizes * direction)
    return update, dict(step_sizes=sizes, prev_updates=update)


def scale_by_rprop(
    learning_rate: Scalar,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.2,
    min_step_size: Scalar = 1e-6,
    max_step_size: Scalar = 50.0,
) -> GradientTransformationExtraArgs:
    """Emits the gradient's sign times a step size that each entry adapts for itself.

    Args:
      learning_rate: The first step size. It cannot be a schedule.
      eta_minus: Shrinks the step size when the sign flips. The entry then rests for that step.
      eta_plus: Grows the step size while the sign holds.
      min_step_size: The least that a step size shrinks to.
      max_step_size: The most that a step size grows to.
    """
    checks.finite(learning_rate=learning_rate)
    hyper = dict(
        eta_minus=eta_minus,
        eta_plus=eta_plus,
        min_step_size=min_step_size,
        max_step_size=max_step_size,
    )
    checks.non_negative(**hyper)
    slots = dict(step_sizes=filled(learning_rate, real=True), prev_updates=zeros())
    return leafwise(_scale_by_rprop, ScaleByRpropState, slots, **hyper)  # type: ignore[arg-type]


def rprop(
    learning_rate: Scalar,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.2,
    min_step_size: Scalar = 1e-6,
    max_step_size: Scalar = 50.0,
) -> GradientTransformationExtraArgs:
    """Rprop: `scale_by_rprop`, turned downhill. It is meant for whole batches, free of noise."""
    return chain(
        scale_by_rprop(learning_rate, eta_minus, eta_plus, min_step_size, max_step_size),
        scale(-1.0),
    )
