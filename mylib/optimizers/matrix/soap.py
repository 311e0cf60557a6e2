"""SOAP and KL-SOAP: Adam, in the eigenbases of the gradient's row and column covariances.

All averages are kept in those bases and turned when they change, which saves a quarter of the
products, and leaves each covariance nearly diagonal.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mylib._core import checks, dtypes
from mylib._core.arrays import nonzero
from mylib._core.moments import Decay, abs_square, debiased_root, ema
from mylib._core.types import (
    GradientTransformationExtraArgs,
    MaskOrFn,
    Scalar,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import average, squares, zeros
from mylib._engine.matrices import matrixwise
from mylib.linalg import qr
from mylib.linalg._matrices import adjoint, identity_like, matmul
from mylib.optimizers.adam import scale_by_adam
from mylib.optimizers.matrix._stacks import diagonal, identities, in_running_units, is_due
from mylib.optimizers.matrix.routed import descend, routed

# Added to eigenvalues, relative to their mean. Directions without gradient then stay as they are.
_DAMPING = 1e-4


class Side(NamedTuple):
    """Orthonormal columns, and the covariance of the rows or the columns in that basis."""

    basis: jax.Array
    covariance: jax.Array


class SoapFactors(NamedTuple):
    """What each matrix's averages are measured in. A side that is too long has None."""

    unit: jax.Array
    left: Side | None
    right: Side | None


class ScaleBySoapState(NamedTuple):
    """The number of steps taken, Adam's moments in the bases, and the factors of each stack."""

    count: jax.Array  # type: ignore[assignment]
    mu: Updates
    nu: Updates
    factors: Any


def _start(shape: tuple[int, int, int], dtype: np.dtype, max_size: int) -> SoapFactors:
    count, *sizes = shape
    sides = (
        Side(identities(count, n, dtype), jnp.zeros((count, n, n), dtype))
        if n <= max_size
        else None
        for n in sizes
    )
    return SoapFactors(jnp.zeros((count, 1, 1), dtypes.real(dtype)), *sides)


def _soap(
    grad: jax.Array,
    state: ScaleBySoapState,
    *,
    b1: Decay,
    b2: Decay,
    b3: Decay,
    eps: jax.Array,
    refresh_every: jax.Array,
    kl: bool = False,
) -> tuple[jax.Array, dict]:
    unit, left, right = state.factors
    grad, unit, shrink = in_running_units(grad, unit, b1, b2, b3)
    bases = [side and side.basis for side in (left, right)]
    grad = _turn(grad, *bases)
    mu = ema(state.mu * shrink, grad, b1)
    nu = ema(state.nu * shrink**2, abs_square(grad), b2)
    # Entries that are only the rounding error of the rotation must not become whole steps.
    floor = eps / nonzero(unit) + 32 * float(jnp.finfo(nu.dtype).eps)
    direction = mu * b1.debias / (debiased_root(nu, b2) + floor)
    update = _turn(direction, *(None if q is None else adjoint(q) for q in bases))

    def observe(side: Side, rows: jax.Array, other: Side | None) -> Side:
        if kl and other:
            rows = rows * jax.lax.rsqrt(_eigenvalues(other, b3))[:, None, :]
        covariance = ema(side.covariance * shrink**2, rows @ adjoint(rows), b3)
        return Side(side.basis, jax.lax.stop_gradient(covariance))

    sides = left and observe(left, grad, right), right and observe(right, adjoint(grad), left)
    mu, nu, sides = jax.lax.cond(
        is_due(state.count, refresh_every), _refresh, lambda *same: same, mu, nu, sides
    )
    return update, dict(mu=mu, nu=nu, factors=SoapFactors(unit, *sides))


def _kl_soap(grad: jax.Array, state: ScaleBySoapState, **hyper: Any) -> tuple[jax.Array, dict]:
    return _soap(grad, state, kl=True, **hyper)


def _turn(x: jax.Array, left: jax.Array | None, right: jax.Array | None) -> jax.Array:
    x = x if left is None else adjoint(left) @ x
    return x if right is None else x @ right


def _eigenvalues(side: Side, b3: Decay) -> jax.Array:
    """Relative to their mean. They start at 1, as a few gradients leave most of them at 0."""
    values = jnp.maximum(diagonal(side.covariance), 0)
    seen = 1 / b3.debias
    return seen * values / nonzero(values.mean(1, keepdims=True)) + (1 - seen) + _DAMPING


def _refresh(mu: jax.Array, nu: jax.Array, sides: tuple) -> tuple[jax.Array, jax.Array, tuple]:
    (left, turn_left), (right, turn_right) = (_improve(s) if s else (None, None) for s in sides)
    # Variances mix by the squares of the weights, which for a reordering is that reordering.
    shares = (None if turn is None else abs_square(turn) for turn in (turn_left, turn_right))
    return _turn(mu, turn_left, turn_right), _turn(nu, *shares), (left, right)


def _improve(side: Side) -> tuple[Side, jax.Array]:
    """One step of orthogonal iteration, largest eigenvalue first. Also returns the rotation."""
    basis, covariance = jax.lax.stop_gradient(side)
    values = diagonal(covariance)
    damped = covariance / nonzero(values.mean(1)[:, None, None]) + _DAMPING * identity_like(basis)
    order = jnp.argsort(-values, axis=1)[:, None, :]
    new = qr(matmul(basis, jnp.take_along_axis(damped, order, axis=2))).Q
    turn = matmul(adjoint(basis), new)
    return Side(new, matmul(matmul(adjoint(turn), covariance), turn)), turn


def _scale_by(
    rule: Any,
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    b3: Scalar,
    refresh_every: int,
    max_size: int,
    routing: MaskOrFn | None,
) -> GradientTransformationExtraArgs:
    checks.below_one(b3=b3)
    checks.positive_integer(refresh_every=refresh_every, max_size=max_size)
    rest = scale_by_adam(b1, b2, eps)
    for_matrices = functools.partial(
        matrixwise,
        rule,
        state_type=ScaleBySoapState,
        slots=dict(mu=zeros(), nu=squares()),
        factors=functools.partial(_start, max_size=max_size),
        b1=average(b1),
        b2=average(b2),
        b3=average(b3),
        eps=eps,
        refresh_every=refresh_every,
    )
    return routed(for_matrices, rest, routing)


def scale_by_soap(
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    b3: Scalar = 0.95,
    refresh_every: int = 10,
    max_size: int = 4096,
    routing: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """Adam's direction, which for a matrix is taken in the eigenbases of `G Gᴴ` and `Gᴴ G`.

    The bases start as the identity, and each refresh improves them by one `linalg.qr`. They are
    constants to `jax.grad`. Vyas et al., 2024, arXiv:2409.11321.

    Args:
      b1: The decay of the average gradient.
      b2: The decay of the average squared gradient.
      eps: Added to the root of that.
      b3: The decay of the covariances.
      refresh_every: The steps between refreshes. Each of the first so many has one too.
      max_size: A longer side keeps the identity as its basis, and has no factors.
      routing: As for `scale_by_muon`.
    """
    return _scale_by(_soap, b1, b2, eps, b3, refresh_every, max_size, routing)


def scale_by_kl_soap(
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    b3: Scalar = 0.95,
    refresh_every: int = 10,
    max_size: int = 4096,
    routing: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """As `scale_by_soap`, with each side's covariance taken after whitening the other side.

    Their Kronecker product is then nearest, in KL divergence, to the gradient's second moment.
    Lin et al., 2025, arXiv:2509.03378.
    """
    return _scale_by(_kl_soap, b1, b2, eps, b3, refresh_every, max_size, routing)


def soap(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskOrFn | None = None,
    **options: Any,
) -> GradientTransformationExtraArgs:
    """`adamw`, with the direction of `scale_by_soap`, which takes the options."""
    return descend(scale_by_soap(b1, b2, eps, **options), learning_rate, weight_decay, mask)


def kl_soap(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskOrFn | None = None,
    **options: Any,
) -> GradientTransformationExtraArgs:
    """`adamw`, with the direction of `scale_by_kl_soap`, which takes the options."""
    return descend(scale_by_kl_soap(b1, b2, eps, **options), learning_rate, weight_decay, mask)
