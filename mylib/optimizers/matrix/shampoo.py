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
from mylib._engine.matrices import matrixwise
from mylib.linalg import einsum, inverse_root
from mylib.linalg._matrices import identity_like
from mylib.optimizers.adam import scale_by_adam
from mylib.optimizers.matrix._stacks import (
    diagonal,
    identities,
    in_running_units,
    is_due,
    rms,
    unit_rms,
)
from mylib.optimizers.matrix.routed import descend, routed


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
    products = einsum("bik,bjk->bij", grad, grad.conj()), einsum("bki,bkj->bij", grad.conj(), grad)
    covariances = tuple(
        ema(old * shrink**2, new, b2) for old, new in zip(covariances, products, strict=True)
    )

    def invert(covariance: jax.Array) -> jax.Array:
        relative = covariance / nonzero(diagonal(covariance).mean(1)[:, None, None])
        return inverse_root(relative + damping * identity_like(relative), root, forward_mode=True)

    roots = jax.lax.cond(
        is_due(state.count, refresh_every), lambda: tuple(map(invert, covariances)), lambda: roots
    )
    direction = einsum("bij,bjk,bkl->bil", roots[0], mu, roots[1])
    adam = mu * b1.debias / (debiased_root(nu, b2) + eps / nonzero(unit))
    factors = ShampooFactors(unit, covariances, roots)
    return unit_rms(direction) * rms(adam), dict(mu=mu, nu=nu, factors=factors)


def scale_by_shampoo(
    b1: Scalar = 0.9,
    b2: Scalar = 0.95,
    eps: Scalar = 1e-8,
    *,
    root: int = 2,
    damping: Scalar = 1e-4,
    refresh_every: int = 10,
    block_size: int = 1024,
    routing: MaskOrFn | None = None,
) -> GradientTransformationExtraArgs:
    """`L**(-1/root) @ mu @ R**(-1/root)` for each block, with the norm of Adam's direction there.

    `L` averages `G Gᴴ`, and `R` averages `Gᴴ G`. Other parameters get Adam's direction. Gupta et
    al., 2018, arXiv:1802.09568; with grafting and blocks, Shi et al., 2023, arXiv:2309.06497.

    Args:
      b1: The decay of the average gradient `mu`.
      b2: The decay of `L`, `R` and Adam's second moment.
      eps: Adam's.
      root: The order of the roots. The first paper has 4, which trains more slowly.
      damping: Added to the eigenvalues, relative to their mean.
      refresh_every: The steps between new roots. Each of the first so many has them too.
      block_size: A longer side is cut into equal blocks.
      routing: As for `scale_by_muon`.
    """
    checks.non_negative(damping=damping)
    checks.positive_integer(root=root, refresh_every=refresh_every, block_size=block_size)
    rest = scale_by_adam(b1, b2, eps)
    for_matrices = functools.partial(
        matrixwise,
        _shampoo,
        state_type=ScaleByShampooState,
        slots=dict(mu=zeros(), nu=squares()),
        factors=_start,
        block_size=int(block_size),
        options=dict(root=int(root)),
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
    **options: Any,
) -> GradientTransformationExtraArgs:
    """`adamw`, with the direction of `scale_by_shampoo`, which takes the options."""
    return descend(scale_by_shampoo(b1, b2, eps, **options), learning_rate, weight_decay, mask)
