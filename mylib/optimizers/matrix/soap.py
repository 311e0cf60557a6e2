"""SOAP: Adam, in the eigenbases of the gradient's row and column covariances.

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
from mylib._engine.matrices import stackwise
from mylib.linalg import qr
from mylib.linalg._matrices import SharedProduct, adjoint, identity_like
from mylib.optimizers.adam import scale_by_adam
from mylib.optimizers.matrix._stacks import diagonal, identities, in_running_units, is_due
from mylib.optimizers.matrix.routed import descend, routed
from mylib.routing.choices import Routing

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
    matmul: SharedProduct,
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
    grad = _turn(matmul, grad, *bases)
    mu = ema(state.mu * shrink, grad, b1)
    nu = ema(state.nu * shrink**2, abs_square(grad), b2)
    # Entries that are only the rounding error of the rotation must not become whole steps.
    floor = eps / nonzero(unit) + 32 * float(jnp.finfo(nu.dtype).eps)
    direction = mu * b1.debias / (debiased_root(nu, b2) + floor)
    update = _turn(matmul, direction, *(None if q is None else adjoint(q) for q in bases))

    def observe(side: Side, rows: jax.Array, other: Side | None) -> Side:
        if kl and other:
            rows = rows * jax.lax.rsqrt(_eigenvalues(other, b3))[:, None, :]
        covariance = ema(side.covariance * shrink**2, matmul(rows, adjoint(rows)), b3)
        return Side(side.basis, covariance)

    sides = left and observe(left, grad, right), right and observe(right, adjoint(grad), left)
    refresh = functools.partial(_refresh, matmul)
    mu, nu, sides = jax.lax.cond(
        is_due(state.count, refresh_every), refresh, lambda *same: same, mu, nu, sides
    )
    return update, dict(mu=mu, nu=nu, factors=SoapFactors(unit, *sides))


def _kl_soap(
    grad: jax.Array, state: ScaleBySoapState, *, matmul: SharedProduct, **hyper: Any
) -> tuple[jax.Array, dict]:
    return _soap(grad, state, matmul=matmul, kl=True, **hyper)


def _turn(
    matmul: SharedProduct, x: jax.Array, left: jax.Array | None, right: jax.Array | None
) -> jax.Array:
    x = x if left is None else matmul(adjoint(left), x)
    return x if right is None else matmul(x, right)


def _eigenvalues(side: Side, b3: Decay) -> jax.Array:
    """Relative to their mean. They start at 1, as a few gradients leave most of them at 0."""
    values = jnp.maximum(diagonal(side.covariance), 0)
    seen = 1 / b3.debias
    return seen * values / nonzero(values.mean(1, keepdims=True)) + (1 - seen) + _DAMPING


def _refresh(
    matmul: SharedProduct, mu: jax.Array, nu: jax.Array, sides: tuple
) -> tuple[jax.Array, jax.Array, tuple]:
    (left, turn_left), (right, turn_right) = (
        _improve(matmul, s) if s else (None, None) for s in sides
    )
    # Variances mix by the squares of the weights, which for a reordering is that reordering.
    shares = (None if turn is None else abs_square(turn) for turn in (turn_left, turn_right))
    return _turn(matmul, mu, turn_left, turn_right), _turn(matmul, nu, *shares), (left, right)


def _improve(matmul: SharedProduct, side: Side) -> tuple[Side, jax.Array]:
    """One step of orthogonal iteration, largest eigenvalue first. Also returns the rotation."""
    basis, covariance = side
    values = diagonal(covariance)
    damped = _damped(covariance / nonzero(values.mean(1)[:, None, None]))
    order = jnp.argsort(-values, axis=1)
    # With the rows in the columns' order, no reflection touches a row that has had no gradient.
    # Adam would magnify the rounding error that it left there.
    damped = jax.vmap(lambda a, order: a[order][:, order])(damped, order)
    turn = jax.vmap(lambda q, back: q[back])(qr(damped, forward_mode=True).Q, jnp.argsort(order))
    new = matmul(basis, turn)
    # A Newton-Schulz step, or rounding would take the basis further from orthonormal every time.
    new = 1.5 * new - 0.5 * matmul(new, matmul(adjoint(new), new))
    return Side(new, matmul(adjoint(turn), covariance, turn)), turn


def _damped(a: jax.Array) -> jax.Array:
    """Keeps the pivots clear of rounding error, where `qr` has no derivative."""
    identity, rounding = identity_like(a), 128 * float(jnp.finfo(a.dtype).eps)
    coupling = abs_square(a - a * identity).sum(1, keepdims=True).max(2, keepdims=True)
    return a + jnp.sqrt(jnp.maximum(_DAMPING**2, rounding**2 * coupling)) * identity


def adam_in_bases(
    kl: bool,
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    b3: Scalar,
    refresh_every: int,
    max_size: int,
    routing: Routing | None,
) -> GradientTransformationExtraArgs:
    """SOAP or KL-SOAP for the matrices, and Adam for the rest."""
    checks.below_one(b3=b3)
    checks.positive_integer(refresh_every=refresh_every, max_size=max_size)
    rest = scale_by_adam(b1, b2, eps)
    for_matrices = functools.partial(
        stackwise,
        _kl_soap if kl else _soap,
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
    routing: Routing | None = None,
) -> GradientTransformationExtraArgs:
    """Adam's direction, which for a matrix is taken in the eigenbases of its covariances.

    The bases `Ql` and `Qr` start as the identity, and each refresh improves them by one
    `linalg.qr`, through which `jax.grad` flows (Vyas et al., 2024, arXiv:2409.11321)::

        L = b3 * L + (1 - b3) * g @ gᴴ
        R = b3 * R + (1 - b3) * gᴴ @ g
        direction = Ql @ adam(Qlᴴ @ g @ Qr) @ Qrᴴ

    Args:
      b1: The decay of the average gradient.
      b2: The decay of the average squared gradient.
      eps: Added to the root of that average.
      b3: The decay of the covariances.
      refresh_every: The steps between refreshes of the bases. There is also one at each of
        the first `refresh_every` steps.
      max_size: A longer side keeps the identity as its basis, and has no factors.
      routing: Overrides which parameters are matrices, and their axes: the result of `find_roles`,
        a dict from path patterns to roles or `MatrixAxes`, or a tree of those.

    Returns:
      A transformation that gives the direction of ascent, without a learning rate.

    >>> grads = {"kernel": jnp.diag(jnp.array([1.0, 30.0]))}
    >>> tx = mylib.scale_by_soap()
    >>> tx.update(grads, tx.init(grads))[0]["kernel"].diagonal().round(2)
    Array([1., 1.], dtype=float32)
    """
    return adam_in_bases(False, b1, b2, eps, b3, refresh_every, max_size, routing)


def soap(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskOrFn | None = None,
    b3: Scalar = 0.95,
    refresh_every: int = 10,
    max_size: int = 4096,
    routing: Routing | None = None,
) -> GradientTransformationExtraArgs:
    """SOAP: AdamW, run for each hidden matrix in the eigenbases of its row and column covariances.

    Choose it where steps are dear and memory is not, as with large batches or a small, badly
    conditioned network. An m x n matrix has `2mn + 2m² + 2n²` numbers of state. The direction is
    `Ql @ adam(Qlᴴ @ g @ Qr) @ Qrᴴ`. Vyas et al., 2024, arXiv:2409.11321.

    Args:
      learning_rate: A number or a schedule. Start from AdamW's, then try two and four times that.
      b1: The decay of the average gradient.
      b2: The decay of the average squared gradient.
      eps: Added to the root of that average.
      weight_decay: The decoupled decay, a number or a schedule. It is multiplied by the rate.
      mask: True for the parameters to decay, as a tree or a function of them. None decays all.
      b3: The decay of the covariances.
      refresh_every: The steps between refreshes of the bases. There is also one at each of
        the first `refresh_every` steps.
      max_size: A longer side keeps the identity as its basis, and has no factors.
      routing: Overrides which parameters are matrices, and their axes: the result of `find_roles`,
        a dict from path patterns to roles or `MatrixAxes`, or a tree of those.

    Returns:
      A transformation that steps by `-learning_rate * (direction + weight_decay * params)`.

    >>> tx, params = mylib.soap(0.02), {"kernel": jnp.diag(jnp.array([1.0, 3.0]))}
    >>> state = tx.init(params)
    >>> for _ in range(5):  # The gradient of |params|**2 / 2 is params.
    ...     updates, state = tx.update(params, state, params)
    ...     params = mylib.apply_updates(params, updates)
    >>> (100 * params["kernel"].diagonal()).round()
    Array([ 90., 290.], dtype=float32)
    """
    direction = scale_by_soap(
        b1, b2, eps, b3=b3, refresh_every=refresh_every, max_size=max_size, routing=routing
    )
    return descend(direction, learning_rate, weight_decay, mask)
