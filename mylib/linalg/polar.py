"""The polar factor of a matrix, by matrix products alone."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mylib._core import checks, meshes
from mylib._core.moments import abs_square
from mylib.linalg import _polar_express
from mylib.linalg._matrices import adjoint, hermitian_product, identity_like, matmul, unit_scaled
from mylib.linalg._polar_express import Polynomial
from mylib.linalg._primitive import as_matrices, to_float

_Product: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]

# The Gram matrix's rounding errors grow about 15-fold a step, so it is formed anew after so many.
_STEPS_ON_ONE_GRAM = 4
# From this size, one matrix keeps all cores busy, and a whole batch would not fit in the cache.
_LARGE = 256


def orthogonalize(a: ArrayLike, steps: int = 4) -> jax.Array:
    """Approximates `U @ Vh` for each matrix `U @ diag(s) @ Vh`, whatever its scale.

    Four steps bring each singular value above 1/500 of the norm to within 20% of 1, five steps
    those above 1/1000 to within 4%, and seven to within rounding. Zeros stay zero. On a GPU or TPU
    the products are in bfloat16, unless `jax.default_matmul_precision("highest")` is in force.

    Args:
      a: Matrices of shape (..., m, n).
      steps: How many Polar Express polynomials to apply (Amsel et al., 2025, arXiv:2505.16932).

    >>> mylib.linalg.orthogonalize(jnp.array([[0.0, 3e20], [-1e19, 0.0]]), steps=7).round(3) + 0
    Array([[ 0.,  1.],
           [-1.,  0.]], dtype=float32)
    """
    checks.positive_integer(steps=steps)
    return _orthogonalize(as_matrices("orthogonalize", a), int(steps))


@functools.partial(jax.jit, static_argnums=1)
def _orthogonalize(a: jax.Array, steps: int) -> jax.Array:
    wide, restore = to_float(a)
    iterate = functools.partial(newton_schulz, polynomials=_polar_express.polynomials(steps))
    return restore(meshes.automatically(iterate, wide, like=wide))


def newton_schulz(a: jax.Array, polynomials: Sequence[Polynomial], tight: bool = True) -> jax.Array:
    """Applies odd polynomials to the singular values, after dividing them by a bound.

    The bound is their 8-norm, which the first step's products give, or if not `tight` their 2-norm.
    """
    if a.size == 0:
        return a
    iterate = functools.partial(_iterate, polynomials=polynomials, tight=tight)
    is_oblong = 2 * max(a.shape[-2:]) >= 3 * min(a.shape[-2:])
    on_one_gram = _STEPS_ON_ONE_GRAM if is_oblong else 1

    def on_cpu(a: jax.Array) -> jax.Array:
        run = functools.partial(iterate, matmul, hermitian_product, on_one_gram)
        if min(a.shape[-2:]) < _LARGE:
            return run(a)
        return jax.lax.map(run, a.reshape(-1, *a.shape[-2:])).reshape(a.shape)

    def on_accelerator(a: jax.Array) -> jax.Array:
        if a.dtype != jnp.float32 or _is_precision_asked_for():
            return iterate(matmul, matmul, on_one_gram, a)
        # The Gram matrix squares the condition number, which bfloat16 can bear for one step only.
        return iterate(_in_bfloat16, _in_bfloat16, 1, a)

    return jax.lax.platform_dependent(a, cpu=on_cpu, default=on_accelerator)


def _is_precision_asked_for() -> bool:
    return jax.default_matmul_precision.value in ("highest", "float32")


def _in_bfloat16(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(
        a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), preferred_element_type=a.dtype
    )


def _iterate(
    product: _Product,
    symmetric: _Product,
    on_one_gram: int,
    a: jax.Array,
    polynomials: Sequence[Polynomial],
    tight: bool,
) -> jax.Array:
    """A step is `x = z(x x^H) x`. Several can be taken on the Gram matrix, and applied at once."""
    is_wide = a.shape[-2] <= a.shape[-1]
    x = unit_scaled(a)
    for first in range(0, len(polynomials), on_one_gram):
        gram = symmetric(x, adjoint(x)) if is_wide else symmetric(adjoint(x), x)
        square = symmetric(gram, gram)
        shrink = _inverse_squared_bound(gram, square, tight) if first == 0 else 1.0
        gram = gram * shrink
        z = _polynomial(polynomials[first], gram, square * shrink**2, symmetric)
        total = z * shrink**0.5
        for coefficients in polynomials[first + 1 : first + on_one_gram]:
            gram = symmetric(z, symmetric(gram, z))
            z = _polynomial(coefficients, gram, symmetric(gram, gram), symmetric)
            total = symmetric(z, total)
        x = product(total, x) if is_wide else product(x, total)
    return x


def _inverse_squared_bound(gram: jax.Array, square: jax.Array, tight: bool) -> jax.Array:
    trace = jnp.trace(gram, axis1=-2, axis2=-1).real[..., None, None]
    inverse = 1 / jnp.where(trace == 0, 1, trace)
    if tight:
        power = jnp.sum(
            abs_square(square * (inverse**2).astype(gram.dtype)), (-2, -1), keepdims=True
        )
        inverse *= jnp.where(trace == 0, 1, power) ** -0.25
    return inverse.astype(gram.dtype)


def _polynomial(
    c: Polynomial, gram: jax.Array, square: jax.Array, symmetric: _Product
) -> jax.Array:
    low = c[0] * identity_like(gram) + c[1] * gram + c[2] * square
    return low if len(c) == 3 else low + symmetric(square, c[3] * gram + c[4] * square)
