"""Shampoo: momentum between inverse roots of the gradient's row and column covariances."""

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
from mylib.linalg import inverse_root
from mylib.linalg._matrices import SharedProduct, adjoint, identity_like
from mylib.optimizers.adam import scale_by_adam
from mylib.optimizers.matrix._stacks import (
    BLOCK_SIZE,
    diagonal,
    fixed,
    identities,
    in_running_units,
    is_due,
    rms,
    unit_rms,
)
from mylib.optimizers.matrix.routed import descend, routed
from mylib.routing.choices import Routing


class ShampooFactors(NamedTuple):
    """The unit of each block's averages, and for both sides a covariance and its inverse root."""

    unit: jax.Array
    covariances: tuple[jax.Array, ...]
    roots: tuple[jax.Array, ...]


class ScaleByShampooState(NamedTuple):
    """The number of steps taken, Adam's moments, and the factors of each stack."""

    count: jax.Array  # type: ignore[assignment]
    mu: Updates
    nu: Updates
    factors: Any


def _start(shape: tuple[int, int, int], dtype: np.dtype) -> ShampooFactors:
    count, *sizes = shape
    return ShampooFactors(
        jnp.zeros((count, 1, 1), dtypes.real(dtype)),
        tuple(jnp.zeros((count, n, n), dtype) for n in sizes),
        tuple(identities(count, n, dtype) for n in sizes),
    )


def _shampoo(
    grad: jax.Array,
    state: ScaleByShampooState,
    *,
    matmul: SharedProduct,
    b1: Decay,
    b2: Decay,
    eps: jax.Array,
    damping: jax.Array,
    refresh_every: jax.Array,
    root: int,
) -> tuple[jax.Array, dict]:
    unit, covariances, roots = state.factors
    grad, unit, shrink = in_running_units(grad, unit, b1, b2)
    mu = ema(state.mu * shrink, grad, b1)
    nu = ema(state.nu * shrink**2, abs_square(grad), b2)
    products = matmul(grad, adjoint(grad)), matmul(adjoint(grad), grad)
    covariances = tuple(
        ema(old * shrink**2, new, b2) for old, new in zip(covariances, products, strict=True)
    )

    def invert(covariance: jax.Array) -> jax.Array:
        relative = covariance / nonzero(diagonal(covariance).mean(1)[:, None, None])
        return inverse_root(relative + damping * identity_like(relative), root, forward_mode=True)

    roots = jax.lax.cond(
        is_due(state.count, refresh_every), lambda: tuple(map(invert, covariances)), lambda: roots
    )
    direction = matmul(roots[0], mu, roots[1])
    adam = mu * b1.debias / (debiased_root(nu, b2) + eps / nonzero(unit))
    factors = ShampooFactors(unit, covariances, roots)
    return unit_rms(direction) * rms(adam), dict(mu=mu, nu=nu, factors=factors)


def scale_by_shampoo(
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    root: int | None = None,
    damping: Scalar = 1e-4,
    refresh_every: int = 10,
    block_size: int | None = None,
    routing: Routing | None = None,
) -> GradientTransformationExtraArgs:
    """Preconditions each matrix by inverse roots of its covariances. The rest get Adam's direction.

    For each block (Gupta et al., 2018, arXiv:1802.09568; Shi et al., 2023, arXiv:2309.06497)::

        L = b2 * L + (1 - b2) * g @ gᴴ
        R = b2 * R + (1 - b2) * gᴴ @ g
        mu = b1 * mu + (1 - b1) * g
        direction = L**(-1/root) @ mu @ R**(-1/root), scaled to the norm of Adam's direction

    Args:
      b1: The decay of the average gradient.
      b2: The decay of the covariances, and of Adam's second moment.
      eps: Added to the denominator of Adam's step, which sets the length of a matrix's step too.
      root: The order of the roots, by default 2. The first paper has 4, which trains more slowly.
      damping: Added to the covariances' eigenvalues, relative to their mean.
      refresh_every: The steps between computations of the roots. There is also one at each of
        the first `refresh_every` steps.
      block_size: A longer side is cut into equal blocks. By default it is 1,024.
      routing: Overrides which parameters are matrices, and their axes: the result of `find_roles`,
        a dict from path patterns to roles or `MatrixAxes`, or a tree of those.

    Returns:
      A transformation that gives the direction of ascent, without a learning rate.

    >>> grads = {"kernel": jnp.diag(jnp.array([1.0, 30.0]))}
    >>> tx = mylib.scale_by_shampoo()
    >>> (100 * tx.update(grads, tx.init(grads))[0]["kernel"].diagonal()).round()
    Array([141.,   5.], dtype=float32)
    """
    checks.non_negative(damping=damping)
    checks.positive_integer(refresh_every=refresh_every)
    rest = scale_by_adam(b1, b2, eps)
    for_matrices = functools.partial(
        stackwise,
        _shampoo,
        state_type=ScaleByShampooState,
        slots=dict(mu=zeros(), nu=squares()),
        factors=_start,
        block_size=fixed("block_size", block_size, BLOCK_SIZE),
        options=dict(root=fixed("root", root, 2)),
        b1=average(b1),
        b2=average(b2),
        eps=eps,
        damping=damping,
        refresh_every=refresh_every,
    )
    return routed(for_matrices, rest, routing)


def shampoo(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: MaskOrFn | None = None,
    root: int | None = None,
    damping: Scalar = 1e-4,
    refresh_every: int = 10,
    block_size: int | None = None,
    routing: Routing | None = None,
) -> GradientTransformationExtraArgs:
    """Shampoo: momentum between inverse roots of the gradient's row and column covariances.

    Choose it where steps are dear and memory is not, and layers are too wide for `soap`: it cuts
    them into blocks. The direction is `L**(-1/root) @ momentum @ R**(-1/root)`, made as long as
    Adam's, and Adam's own for the rest. Gupta et al., 2018, arXiv:1802.09568; with grafting and
    blocks, Shi et al., 2023, arXiv:2309.06497.

    Args:
      learning_rate: A number or a schedule. Start from AdamW's, then try two and four times that.
      b1: The decay of the average gradient.
      b2: The decay of the covariances, and of Adam's second moment.
      eps: Added to the denominator of Adam's step, which sets the length of a matrix's step too.
      weight_decay: The decoupled decay, a number or a schedule. It is multiplied by the rate.
      mask: True for the parameters to decay, as a tree or a function of them. None decays all.
      root: The order of the roots, by default 2. The first paper has 4, which trains more slowly.
      damping: Added to the covariances' eigenvalues, relative to their mean.
      refresh_every: The steps between computations of the roots. There is also one at each of
        the first `refresh_every` steps.
      block_size: A longer side is cut into equal blocks. By default it is 1,024.
      routing: Overrides which parameters are matrices, and their axes: the result of `find_roles`,
        a dict from path patterns to roles or `MatrixAxes`, or a tree of those.

    Returns:
      A transformation that steps by `-learning_rate * (direction + weight_decay * params)`.

    >>> tx, params = mylib.shampoo(0.02), {"kernel": jnp.diag(jnp.array([1.0, 3.0]))}
    >>> state = tx.init(params)
    >>> for _ in range(5):  # The gradient of |params|**2 / 2 is params.
    ...     updates, state = tx.update(params, state, params)
    ...     params = mylib.apply_updates(params, updates)
    >>> (100 * params["kernel"].diagonal()).round()
    Array([ 87., 296.], dtype=float32)
    """
    direction = scale_by_shampoo(
        b1,
        b2,
        eps,
        root=root,
        damping=damping,
        refresh_every=refresh_every,
        block_size=block_size,
        routing=routing,
    )
    return descend(direction, learning_rate, weight_decay, mask)
