"""Optimistic methods, which converge in min-max games where gradient descent goes in circles.

Daskalakis et al., 2017, arXiv:1711.00141; Mokhtari et al., 2019, arXiv:1901.08511.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from mylib._core import checks
from mylib._core.types import GradientTransformationExtraArgs, Scalar, ScalarOrSchedule, Updates
from mylib._engine import each, shared, treewise, zeros
from mylib._engine.rules import Slots
from mylib.optimizers.adam import scale_by_adam
from mylib.transforms import chain, scale_by_learning_rate


class ScaleByOptimisticGradientState(NamedTuple):
    """Whether no step has been taken yet, and the last gradient."""

    is_initial_step: jax.Array
    previous_gradient: Updates


def _extrapolate(
    grad: jax.Array, previous: jax.Array, *, alpha: jax.Array, beta: jax.Array
) -> jax.Array:
    return alpha * grad + beta * (grad - previous)


def _scale_by_optimistic_gradient(
    grads: list[jax.Array],
    state: ScaleByOptimisticGradientState,
    params: list[None],
    *,
    alpha: jax.Array,
    beta: jax.Array,
) -> tuple[list[jax.Array], dict]:
    beta = jnp.where(state.is_initial_step, 0, beta)
    updates = each(_extrapolate, grads, state.previous_gradient, alpha=alpha, beta=beta)
    return updates, dict(is_initial_step=False, previous_gradient=grads)


def scale_by_optimistic_gradient(
    alpha: Scalar = 1.0, beta: Scalar = 1.0
) -> GradientTransformationExtraArgs:
    """Emits `alpha * g + beta * (g - previous_g)`, and at the first step `alpha * g`."""
    checks.finite(alpha=alpha, beta=beta)
    slots: Slots = dict(is_initial_step=shared(True, bool), previous_gradient=zeros())
    return treewise(
        _scale_by_optimistic_gradient, ScaleByOptimisticGradientState, slots, alpha=alpha, beta=beta
    )


def optimistic_gradient_descent(
    learning_rate: ScalarOrSchedule, alpha: Scalar = 1.0, beta: Scalar = 1.0
) -> GradientTransformationExtraArgs:
    """Optimistic gradient descent: `scale_by_optimistic_gradient`, then the learning rate."""
    return chain(scale_by_optimistic_gradient(alpha, beta), scale_by_learning_rate(learning_rate))


def optimistic_adam_v2(
    learning_rate: ScalarOrSchedule,
    *,
    alpha: Scalar = 1.0,
    beta: Scalar = 1.0,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    nesterov: bool = True,
) -> GradientTransformationExtraArgs:
    """Optimistic Adam: `scale_by_adam`, `scale_by_optimistic_gradient`, then the learning rate."""
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_optimistic_gradient(alpha, beta),
        scale_by_learning_rate(learning_rate),
    )


def optimistic_adam(
    learning_rate: Scalar,
    optimism: Scalar | None = None,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
) -> GradientTransformationExtraArgs:
    """Steps by `-learning_rate * u - optimism * (u - previous_u)`, for Adam's direction `u`.

    Optax deprecates this form for `optimistic_adam_v2`, which takes a schedule.

    Args:
      learning_rate: A number.
      optimism: The weight of the change in `u`. By default it is the learning rate.
      b1: The decay of the average gradient.
      b2: The decay of the average squared gradient.
      eps: Added to the root of that.
      eps_root: Added inside the root.
      mu_dtype: The dtype to store the average gradient in. By default it is float32 or better.
      nesterov: Look one step ahead with the average gradient.
    """
    checks.finite(learning_rate=learning_rate)
    beta = learning_rate if optimism is None else optimism
    adam: dict[str, Any] = dict(b1=b1, b2=b2, eps=eps, eps_root=eps_root, mu_dtype=mu_dtype)
    return optimistic_adam_v2(1.0, alpha=learning_rate, beta=beta, nesterov=nesterov, **adam)
