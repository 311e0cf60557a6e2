"""AdaGrad. Duchi et al., 2011, JMLR 12."""

from typing import NamedTuple

import jax

from mylib._core import checks
from mylib._core.moments import add_square, root
from mylib._core.types import GradientTransformationExtraArgs, Scalar, ScalarOrSchedule, Updates
from mylib._engine import leafwise, squares
from mylib.transforms import chain, scale_by_learning_rate


class ScaleByRssState(NamedTuple):
    """The sum of all squared gradients so far."""

    sum_of_squares: Updates


def _scale_by_rss(
    grad: jax.Array, state: ScaleByRssState, param: None, *, eps: jax.Array
) -> tuple[jax.Array, dict]:
    total = add_square(state.sum_of_squares, grad)
    return grad / root(total, eps), dict(sum_of_squares=total)


def scale_by_rss(
    initial_accumulator_value: Scalar = 0.1, eps: Scalar = 1e-7
) -> GradientTransformationExtraArgs:
    """Emits `g / sqrt(s + eps)`, where `s` sums `|g|**2` from `initial_accumulator_value` on."""
    checks.non_negative(initial_accumulator_value=initial_accumulator_value, eps=eps)
    slots = dict(sum_of_squares=squares(initial_accumulator_value))
    return leafwise(_scale_by_rss, ScaleByRssState, slots, eps=eps)


def adagrad(
    learning_rate: ScalarOrSchedule, initial_accumulator_value: Scalar = 0.1, eps: Scalar = 1e-7
) -> GradientTransformationExtraArgs:
    """AdaGrad: `scale_by_rss`, then the learning rate. Each entry's steps shrink as it is used."""
    return chain(
        scale_by_rss(initial_accumulator_value, eps), scale_by_learning_rate(learning_rate)
    )
