"""MADGRAD. Defazio and Jelassi, 2021, arXiv:2101.11075."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mylib._core import checks
from mylib._core.moments import Decay, add_square, root
from mylib._core.types import (
    GradientTransformationExtraArgs,
    Params,
    Scalar,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import average, columns, copy_of_params, each, squares, treewise, zeros
from mylib.transforms import add_decayed_weights, chain


class MadgradState(NamedTuple):
    """The number of steps, the weighted sums of `|g|**2` and of `g`, and the first parameters."""

    count: jax.Array  # type: ignore[assignment]
    grad_sum_sq: Updates
    s: Updates
    x0: Params


def _leaf(
    grad: jax.Array,
    nu: jax.Array,
    s: jax.Array,
    start: jax.Array,
    param: jax.Array,
    *,
    weight: jax.Array,
    root_weight: jax.Array,
    momentum: Decay,
    eps: jax.Array,
) -> tuple[jax.Array, ...]:
    nu, s = add_square(nu, root_weight * grad), s + weight * grad
    cube_root = jnp.exp(jnp.log(root(nu)) * (2 / 3))  # A CPU has no vector code for `cbrt`.
    return momentum.weight * (start - param - s / (cube_root + eps)), nu, s


def _scale_by_madgrad(
    grads: list[jax.Array],
    state: MadgradState,
    params: list[jax.Array],
    *,
    learning_rate: jax.Array,
    **hyper: Any,
) -> tuple[list[jax.Array], dict]:
    rate = jnp.where(learning_rate == 0, 0, learning_rate + hyper["eps"])
    weight = rate * jnp.sqrt(state.count.astype(rate.dtype))
    slots = state.grad_sum_sq, state.s, state.x0
    rows = each(_leaf, grads, *slots, params, weight=weight, root_weight=root(weight), **hyper)
    updates, nu, s = columns(rows, 3)
    return updates, dict(grad_sum_sq=nu, s=s)


def scale_by_madgrad(
    learning_rate: ScalarOrSchedule, momentum: Scalar = 0.9, eps: Scalar = 1e-6
) -> GradientTransformationExtraArgs:
    """Dual averaging with a cube root. The updates are whole steps downhill.

    At step `t`, counted from 1, with `x0` the first parameters::

        w = (learning_rate + eps) * sqrt(t)
        z = x0 - sum(w * g) / (cbrt(sum(w * |g|**2)) + eps)
        x = momentum * x + (1 - momentum) * z

    A learning rate of 0 gives the weight `w = 0`.
    """
    checks.finite_or_schedule(learning_rate=learning_rate)
    if not callable(learning_rate):
        checks.non_negative(learning_rate=learning_rate)
    checks.below_one(momentum=momentum)
    checks.non_negative(eps=eps)
    return treewise(
        _scale_by_madgrad,
        MadgradState,
        dict(grad_sum_sq=squares(), s=zeros(), x0=copy_of_params()),
        needs_params=True,
        learning_rate=learning_rate,
        momentum=average(momentum),
        eps=eps,
    )


def madgrad(
    learning_rate: ScalarOrSchedule,
    momentum: Scalar = 0.9,
    weight_decay: ScalarOrSchedule = 0.0,
    eps: Scalar = 1e-6,
) -> GradientTransformationExtraArgs:
    """MADGRAD: `scale_by_madgrad` on `g + weight_decay * params`."""
    return chain(add_decayed_weights(weight_decay), scale_by_madgrad(learning_rate, momentum, eps))
