"""COCOB-Backprop. Orabona and Tommasi, 2017, arXiv:1705.07795."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mylib._core import checks
from mylib._core.types import (
    GradientTransformationExtraArgs,
    MaskOrFn,
    Params,
    Scalar,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import copy_of_params, filled, leafwise, zeros
from mylib.transforms import add_decayed_weights, chain, scale_by_learning_rate


class COCOBState(NamedTuple):
    """For each entry: its start, the sum of `-g`, the maximum and sum of `|g|`, and winnings."""

    init_particles: Params
    cumulative_gradients: Updates
    scale: Updates
    subgradients: Updates
    reward: Updates


def _scale_by_cocob(
    grad: jax.Array, state: COCOBState, param: jax.Array, *, alpha: jax.Array
) -> tuple[jax.Array, dict]:
    bet = param - state.init_particles
    outcomes = state.cumulative_gradients - grad
    largest = jnp.maximum(state.scale, jnp.abs(grad))
    sizes = state.subgradients + jnp.abs(grad)
    reward = jnp.maximum(state.reward - (jnp.conj(grad) * bet).real, 0)
    # Two ratios, since the paper's products of two gradients would overflow.
    unit, share = jnp.maximum(largest, jnp.finfo(largest.dtype).tiny), 1 / jnp.maximum(alpha, 1)
    stake = (largest + reward) * share / jnp.maximum((largest + sizes) * share, unit)
    new_bet = outcomes / unit * stake
    fields = dict(cumulative_gradients=outcomes, scale=largest, subgradients=sizes, reward=reward)
    return new_bet - bet, fields


def scale_by_cocob(alpha: Scalar = 100.0, eps: Scalar = 1e-8) -> GradientTransformationExtraArgs:
    """Treats each entry's distance from its start `x0` as a bet on the sign of the next gradient.

    With `L` the largest `|g|` so far, starting from `eps`::

        reward = max(reward - g * (x - x0), 0)
        x = x0 - sum(g) * (L + reward) / (L * max(sum(|g|) + L, alpha * L))

    The updates are whole steps downhill. A larger `alpha` makes the first bets smaller.
    """
    checks.non_negative(alpha=alpha, eps=eps)
    slots = dict(
        init_particles=copy_of_params(),
        cumulative_gradients=zeros(),
        scale=filled(eps, real=True),
        subgradients=filled(0.0, real=True),
        reward=filled(0.0, real=True),
    )
    return leafwise(_scale_by_cocob, COCOBState, slots, needs_params=True, alpha=alpha)


def cocob(
    learning_rate: ScalarOrSchedule = 1.0,
    alpha: Scalar = 100.0,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """COCOB: `scale_by_cocob` on `learning_rate * (g + weight_decay * params)`.

    The bets do not depend on the gradients' scale, so a constant learning rate changes nothing.
    """
    return chain(
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate, flip_sign=False),
        scale_by_cocob(alpha, eps),
    )
