"""Weight decay."""

from typing import NamedTuple

import jax

from mylib._core import checks
from mylib._core.types import (
    EmptyState,
    GradientTransformationExtraArgs,
    MaskOrFn,
    ScalarOrSchedule,
)
from mylib._engine import leafwise
from mylib.transforms.masking import masked


class WeightDecaySchedule(NamedTuple):
    """The number of steps taken, kept when the weight decay is a schedule."""

    count: jax.Array  # type: ignore[assignment]


def _add_decayed_weights(
    grad: jax.Array, state: tuple, param: jax.Array, *, weight_decay: jax.Array
) -> tuple[jax.Array, dict]:
    return grad + weight_decay * param, {}


def add_decayed_weights(
    weight_decay: ScalarOrSchedule = 0.0, mask: MaskOrFn | None = None
) -> GradientTransformationExtraArgs:
    """Adds `weight_decay * params` to the updates. It belongs before the learning rate.

    Args:
      weight_decay: A number or a schedule.
      mask: True for the parameters to decay, in any form that `masked` takes. None decays all.
    """
    checks.finite_or_schedule(weight_decay=weight_decay)
    state_type = WeightDecaySchedule if callable(weight_decay) else EmptyState
    tx = leafwise(_add_decayed_weights, state_type, needs_params=True, weight_decay=weight_decay)
    return tx if mask is None else masked(tx, mask)
