"""Stochastic gradient descent."""

import jax
from jax.typing import DTypeLike

from mylib._core import checks
from mylib._core.types import GradientTransformationExtraArgs, Scalar, ScalarOrSchedule
from mylib.transforms import add_noise, chain, identity, scale_by_learning_rate, trace


def optional_momentum(
    momentum: Scalar | None, nesterov: bool, accumulator_dtype: DTypeLike | None = None
) -> GradientTransformationExtraArgs:
    """`trace`, or no state at all if the momentum is None."""
    if momentum is None:
        return identity()
    checks.finite(momentum=momentum)
    return trace(momentum, nesterov, accumulator_dtype)


def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
) -> GradientTransformationExtraArgs:
    """Steps by `-learning_rate * g`, or with `momentum` by `-learning_rate * m`; see `trace`.

    >>> tx = mylib.sgd(0.25)
    >>> params = jnp.array([1.0, 2.0])
    >>> updates, state = tx.update(2 * params, tx.init(params))
    >>> mylib.apply_updates(params, updates)
    Array([0.5, 1. ], dtype=float32)
    """
    return chain(
        optional_momentum(momentum, nesterov, accumulator_dtype),
        scale_by_learning_rate(learning_rate),
    )


def noisy_sgd(
    learning_rate: ScalarOrSchedule,
    eta: Scalar = 0.01,
    gamma: Scalar = 0.55,
    key: int | jax.Array | None = None,
) -> GradientTransformationExtraArgs:
    """SGD on gradients with fading Gaussian noise; see `add_noise`. No `key` means the seed 0."""
    return chain(add_noise(eta, gamma, key), scale_by_learning_rate(learning_rate))
