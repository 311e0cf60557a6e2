"""PSGD Kron: triangular factors, fitted by descent so that they whiten the momentum."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mylib._core import checks
from mylib._core.moments import abs_square
from mylib._core.types import GradientTransformationExtraArgs, MaskOrFn, Scalar, ScalarOrSchedule
from mylib._engine.matrices import stackwise
from mylib.linalg._matrices import SharedProduct, adjoint
from mylib.linalg._triangular import invert_upper
from mylib.optimizers.adam import scale_by_adam
from mylib.optimizers.matrix._stacks import (
    ADAM_RMS,
    BLOCK_SIZE,
    fixed,
    identities,
    is_due,
    rms,
    unit_rms,
)
from mylib.optimizers.matrix.muon import momentum
from mylib.optimizers.matrix.routed import descend, routed
from mylib.routing.choices import Routing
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
    matmul: SharedProduct,
    fit_rate: jax.Array,
    damping: jax.Array,
    refresh_every: jax.Array,
) -> tuple[jax.Array, dict]:
    grad = unit_rms(grad)
    fit = functools.partial(_fit, matmul, grad=grad, rate=fit_rate, damping=damping)
    left, right = jax.lax.cond(
        is_due(state.count, refresh_every), fit, lambda *same: same, *state.factors
    )
    direction = matmul(adjoint(left), matmul(left, grad, adjoint(right)), right)
    return ADAM_RMS * unit_rms(direction), dict(factors=(left, right))


def _fit(
    matmul: SharedProduct,
    left: jax.Array,
    right: jax.Array,
    *,
    grad: jax.Array,
    rate: jax.Array,
    damping: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """A step on `|Ql (G + noise) Qrᴴ|² + |Ql⁻ᴴ V Qr⁻¹|²`, with the random `V` integrated out."""
    whitened = matmul(left, grad, adjoint(right))
    inverses = invert_upper(left), invert_upper(right)
    rate = jnp.where(rms(grad) == 0, 0, rate)

    def step(
        q: jax.Array, a: jax.Array, inverse: jax.Array, other: jax.Array, its_inverse: jax.Array
    ) -> jax.Array:
        too_large = matmul(a, adjoint(a)) + damping * _square_norm(other) * matmul(q, adjoint(q))
        too_small = _square_norm(its_inverse) * matmul(adjoint(inverse), inverse)
        slope = jnp.triu(too_large - too_small) / _spectral_norm(too_large + too_small)
        return q - matmul(rate * slope, q)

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
    row *= jax.lax.rsqrt(_square_norm(row))
    return jnp.sqrt(_square_norm(jnp.matmul(row, a, precision="highest")))


def scale_by_kron(
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    eps: Scalar = 1e-8,
    *,
    fit_rate: Scalar = 0.3,
    damping: Scalar = 1e-6,
    refresh_every: int = 2,
    block_size: int | None = None,
    routing: Routing | None = None,
) -> GradientTransformationExtraArgs:
    """Whitens each matrix's momentum by two learned factors. The rest get Adam's direction.

    The triangular factors `Ql` and `Qr` descend on a loss that is least where the direction's rows,
    and its columns, are uncorrelated and equally long (Li, 2015, arXiv:1512.04202)::

        mu = b1 * mu + (1 - b1) * g
        direction = Qlᴴ Ql @ mu @ Qrᴴ Qr, scaled to a root mean square of 0.2

    Args:
      b1: The decay of the momentum, which for the other parameters is Adam's first moment.
      b2: The decay of the second moment of the Adam step that biases and embeddings take.
      eps: Added to the denominator of that Adam step. A matrix's momentum is dropped where it is
        below `eps` and the gradient is zero, so that an unused matrix comes to rest.
      fit_rate: The relative step of the factors.
      damping: The variance of noise that the fit adds to the momentum, relative to its own. It
        bounds the factors in directions that have no gradient.
      refresh_every: The steps between fits of the factors. There is also one at each of
        the first `refresh_every` steps.
      block_size: A longer side is cut into equal blocks. By default it is 1,024.
      routing: Overrides which parameters are matrices, and their axes: the result of `find_roles`,
        a dict from path patterns to roles or `MatrixAxes`, or a tree of those.

    Returns:
      A transformation that gives the direction of ascent, without a learning rate.

    >>> grads = {"kernel": jnp.diag(jnp.array([1.0, 30.0]))}
    >>> tx = mylib.scale_by_kron()
    >>> (100 * tx.update(grads, tx.init(grads))[0]["kernel"].diagonal()).round()
    Array([ 3., 40.], dtype=float32)
    """
    checks.below_one(fit_rate=fit_rate)
    checks.positive(damping=damping)
    checks.positive_integer(refresh_every=refresh_every)
    mean = momentum(b1, nesterov=False, eps=eps)
    whiten = functools.partial(
        stackwise,
        _kron,
        state_type=ScaleByKronState,
        factors=_start,
        block_size=fixed("block_size", block_size, BLOCK_SIZE),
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
    fit_rate: Scalar = 0.3,
    damping: Scalar = 1e-6,
    refresh_every: int = 2,
    block_size: int | None = None,
    routing: Routing | None = None,
) -> GradientTransformationExtraArgs:
    """PSGD Kron: each hidden matrix steps along its momentum, whitened from both sides.

    Choose it for a preconditioner with a memory, as SOAP's has, in half of SOAP's state. Its steps
    take the longest. The direction is `Qlᴴ Ql @ momentum @ Qrᴴ Qr`, with triangular factors that
    are fitted by descent, and Adam's for the rest. Li, 2015, arXiv:1512.04202; Pooladzandi and Li,
    2024, arXiv:2402.04553.

    Args:
      learning_rate: A number or a schedule. Start from AdamW's, then try two and four times that.
      b1: The decay of the momentum, which for the other parameters is Adam's first moment.
      b2: The decay of the second moment of the Adam step that biases and embeddings take.
      eps: Added to the denominator of that Adam step. A matrix's momentum is dropped where it is
        below `eps` and the gradient is zero, so that an unused matrix comes to rest.
      weight_decay: The decoupled decay, a number or a schedule. It is multiplied by the rate.
      mask: True for the parameters to decay, as a tree or a function of them. None decays all.
      fit_rate: The relative step of the factors.
      damping: The variance of noise that the fit adds to the momentum, relative to its own. It
        bounds the factors in directions that have no gradient.
      refresh_every: The steps between fits of the factors. There is also one at each of
        the first `refresh_every` steps.
      block_size: A longer side is cut into equal blocks. By default it is 1,024.
      routing: Overrides which parameters are matrices, and their axes: the result of `find_roles`,
        a dict from path patterns to roles or `MatrixAxes`, or a tree of those.

    Returns:
      A transformation that steps by `-learning_rate * (direction + weight_decay * params)`.

    >>> tx, params = mylib.kron(0.02), {"kernel": jnp.diag(jnp.array([1.0, 3.0]))}
    >>> state = tx.init(params)
    >>> for _ in range(5):  # The gradient of |params|**2 / 2 is params.
    ...     updates, state = tx.update(params, state, params)
    ...     params = mylib.apply_updates(params, updates)
    >>> (100 * params["kernel"].diagonal()).round()
    Array([ 97., 297.], dtype=float32)
    """
    direction = scale_by_kron(
        b1,
        b2,
        eps,
        fit_rate=fit_rate,
        damping=damping,
        refresh_every=refresh_every,
        block_size=block_size,
        routing=routing,
    )
    return descend(direction, learning_rate, weight_decay, mask)
