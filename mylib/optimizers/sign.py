"""SignSGD and Signum. Bernstein et al., 2018, arXiv:1802.04434."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from mylib._core import checks
from mylib._core.types import EmptyState, GradientTransformationExtraArgs, Scalar, ScalarOrSchedule
from mylib._engine import leafwise
from mylib.transforms import chain, ema, scale_by_learning_rate


def _scale_by_sign(grad: jax.Array, state: EmptyState, param: None) -> tuple[jax.Array, dict]:
    return jnp.sign(grad), {}


def scale_by_sign() -> GradientTransformationExtraArgs:
    """Emits `g / |g|` for each entry, and 0 for 0."""
    return leafwise(_scale_by_sign)


def sign_sgd(learning_rate: ScalarOrSchedule) -> GradientTransformationExtraArgs:
    """Moves each entry by the learning rate, against the sign of its gradient."""
    return chain(scale_by_sign(), scale_by_learning_rate(learning_rate))


def signum(
    learning_rate: ScalarOrSchedule, beta: Scalar = 0.9, accumulator_dtype: DTypeLike | None = None
) -> GradientTransformationExtraArgs:
    """As `sign_sgd`, with the sign of the average `m = beta * m + (1 - beta) * g`."""
    checks.fraction(beta=beta)
    return chain(
        ema(beta, debias=False, accumulator_dtype=accumulator_dtype),
        scale_by_sign(),
        scale_by_learning_rate(learning_rate),
    )
