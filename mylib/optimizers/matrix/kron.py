"""PSGD Kron: triangular factors, fitted by descent so that they whiten the momentum."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mylib._core import checks
from mylib._core.moments import abs_square
from mylib._core.types import GradientTransformationExtraArgs, MaskOrFn, Scalar, ScalarOrSchedule
from mylib._engine.matrices import matrixwise
from mylib.linalg._matrices import adjoint
from mylib.linalg._triangular import invert_upper
from mylib.optimizers.adam import scale_by_adam
from mylib.optimizers.matrix._stacks import ADAM_RMS, identities, is_due, rms, unit_rms
from mylib.optimizers.matrix.muon import momentum
from mylib.optimizers.matrix.routed import descend, routed
from mylib.transforms import chain


class ScaleByKronState(NamedTuple):
    """The number of steps taken, and each stack's left and right upper triangular factors."""

    count: jax.Array  # type: ignore[assignment]
    factors: Any


def _start(shape: tuple[int, int, int], dtype: np.dtype) -> tuple[jax.Array, ...]:
    return tuple(identities(shape[0], size, dtype) for size in shape[1:])


def _kron(
    grad: jax.Array,
    state: ScaleByKronState,
    *,
    fit_rate: jax.Array,
    damping: jax.Array,
    refresh_every: jax.Array,
) -> tuple[jax.Array, dict]:
    grad = unit_rms(grad)
    fit = functools.partial(_fit, grad=grad, rate=fit_rate, damping=damping)
    left, right = jax.lax.cond(
        is_due(state.count, refresh_every), fit, lambda *same: same, *state.factors
    )
    direction = adjoint(left) @ (left @ grad @ adjoint(right)) @ right
    return ADAM_RMS * unit_rms(direction), dict(factors=(left, right))


def _fit(
    left: jax.Array, right: jax.Array, *, grad: jax.Array, rate: jax.Array, damping: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A step on `|Ql (G + noise) Qrᴴ|² + |Ql⁻ᴴ V Qr⁻¹|²`, with the random `V` integrated out."""
    whitened = left @ grad @ adjoint(right)
    inverses = invert_upper(left), invert_upper(right)
    rate = jnp.where(rms(grad) == 0, 0, rate)

    def step(
        q: jax.Array, a: jax.Array, inverse: jax.Array, other: jax.Array, its_inverse: jax.Array
    ) -> jax.Array:
        too_large = a @ adjoint(a) + damping * _square_norm(other) * (q @ adjoint(q))
        too_small = _square_norm(its_inverse) * (adjoint(inverse) @ inverse)
        slope = jnp.triu(too_large - too_small) / _spectral_norm(too_large + too_small)
        return q - rate * slope @ q

    left, right = (
        step(left, whitened, inverses[0], right, inverses[1]),
        step(right, adjoint(whitened), inverses[1], left, inverses[0]),
    )
    # Only the product of their scales matters, so one could otherwise drift out of range.
    balance = (_square_norm(right) / _square_norm(left)) ** 0.25
    return left * balance, right / balance


def _square_norm(x: jax.Array) -> jax.Array:
    return jnp.sum(abs_square(x), axis=(1, 2), keepdims=True)


def _spectral_norm(a: jax.Array) -> jax.Array:
    """An estimate, from below, for positive definite matrices: a power step on the longest row."""
    lengths = jnp.sum(abs_square(a), axis=2, keepdims=True)
    row = jnp.take_along_axis(a, jnp.argmax(lengths, axis=1, keepdims=True), axis=1)
    return jnp.sqrt(_square_norm((row * jax.lax.rsqrt(_square_norm(row))) @ a))


def scale_by_kron(
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    eps: Scalar = 1e-8,
    *,
    fit_rate: Scalar = 0.3,
    damping: Scalar = 1e-6,
    refresh_every: int = 2,
    block_size: int = 1024,
    routing: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """`Qlᴴ Ql @ momentum @ Qrᴴ Qr` for each block, given a root mean square of 0.2.

    The factors learn to whiten the momentum. Other parameters get Adam's direction. Li, 2015,
    arXiv:1512.04202; Pooladzandi and Li, 2024, arXiv:2402.04553.

    Args:
      b1: The decay of the momentum, which for the other parameters is Adam's.
      b2: The decay of Adam's second moment.
      eps: Adam's.
      fit_rate: The relative step of the factors.
      damping: The variance of noise that the fit adds to the momentum, relative to its own. It
        bounds the factors in directions that have no gradient.
      refresh_every: The steps between fits. Each of the first so many has one too.
      block_size: A longer side is cut into equal blocks.
      routing: As for `scale_by_muon`.
    """
    checks.below_one(fit_rate=fit_rate)
    checks.positive(damping=damping)
    checks.positive_integer(refresh_every=refresh_every, block_size=block_size)
    mean = momentum(b1, nesterov=False)
    whiten = functools.partial(
        matrixwise,
        _kron,
        state_type=ScaleByKronState,
        factors=_start,
        block_size=int(block_size),
        fit_rate=fit_rate,
        damping=damping,
        refresh_every=refresh_every,
    )
    rest = scale_by_adam(b1, b2, eps)
    return routed(lambda views: chain(mean, whiten(views)), rest, routing)


def kron(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    eps: Scalar = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskOrFn | None = None,
    **options: Any,
) -> GradientTransformationExtraArgs:
    """`adamw`, with the direction of `scale_by_kron`, which takes the options."""
    return descend(scale_by_kron(b1, b2, eps, **options), learning_rate, weight_decay, mask)
