"""AdaDelta. Zeiler, 2012, arXiv:1212.5701."""

from typing import NamedTuple

import jax

from mylib._core import checks
from mylib._core.compiler import computed_once
from mylib._core.moments import Decay, ema_of_square, root
from mylib._core.types import (
    GradientTransformationExtraArgs,
    MaskOrFn,
    Scalar,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import average, leafwise, squares
from mylib.transforms import add_decayed_weights, chain, scale_by_learning_rate


class ScaleByAdaDeltaState(NamedTuple):
    """The average squared gradient and the average squared update."""

    e_g: Updates
    e_x: Updates


def _scale_by_adadelta(
    grad: jax.Array, state: ScaleByAdaDeltaState, param: None, *, rho: Decay, eps: jax.Array
) -> tuple[jax.Array, dict]:
    e_g = ema_of_square(state.e_g, grad, rho)
    # Stored, or XLA would copy the old `e_x` to work the update out twice.
    update = computed_once(grad * root(state.e_x, eps) / root(e_g, eps))
    return update, dict(e_g=e_g, e_x=ema_of_square(state.e_x, update, rho))


def scale_by_adadelta(rho: Scalar = 0.9, eps: Scalar = 1e-6) -> GradientTransformationExtraArgs:
    """Gives the gradient the size of recent updates::

        e_g = rho * e_g + (1 - rho) * |g|**2
        update = g * sqrt(e_x + eps) / sqrt(e_g + eps)
        e_x = rho * e_x + (1 - rho) * |update|**2

    `eps` also sets the size of the first updates.
    """
    checks.fraction(rho=rho)
    checks.non_negative(eps=eps)
    slots = dict(e_g=squares(), e_x=squares())
    return leafwise(_scale_by_adadelta, ScaleByAdaDeltaState, slots, rho=average(rho), eps=eps)


def adadelta(
    learning_rate: ScalarOrSchedule | None = None,
    rho: Scalar = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """AdaDelta: an L2 penalty, `scale_by_adadelta`, then the learning rate.

    The paper's method has a learning rate of 1. None is refused: it would leave out the minus sign
    too, and climb. For a chain that supplies its own rate, use `scale_by_adadelta`.
    """
    if learning_rate is None:
        raise ValueError(
            "adadelta needs a learning_rate, as without one it would climb the loss. The paper's "
            "is 1. In a chain that supplies its own, use scale_by_adadelta."
        )
    return chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_adadelta(rho, eps),
        scale_by_learning_rate(learning_rate),
    )
