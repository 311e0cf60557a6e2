"""QR of tall matrices by matrix products, where that is accurate.

Split A into its top n rows and the rest. The Cholesky factor B of the rest's Gram matrix gives
rest = Y B with Y orthonormal (twice over if need be: CholeskyQR2, Fukaya et al., 2014). Householder
reflections cannot tell [top; B] from A, so the QR of that small matrix, [U; V] R, has LAPACK's
signs, and Q = [U; Y V].
"""

import jax
import jax.numpy as jnp

from mylib._core.moments import abs_square
from mylib.linalg._matrices import adjoint, matmul
from mylib.linalg._qr import householder
from mylib.linalg._triangular import invert_upper

# The most that rounding errors may be magnified: in Q's orthogonality, for one pass to be enough,
# and in the residual, for two.
_ONE_PASS_GROWTH = 2.0
_TWO_PASS_GROWTH = 16.0

# A matrix product adds its terms in order, so its error grows with their number.
_LONGEST_SUM = 2**16


def is_tall(a: jax.Array) -> bool:
    """Whether the matrices of a batch are tall and large enough to gain."""
    _, m, n = a.shape
    return m >= 8 * n and m * n >= 2**15


def factor(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Q and R for a batch. Each matrix takes the fastest route that is accurate for it."""
    return jax.lax.map(_factor_one, a)


def _factor_one(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    n = a.shape[1]
    top = a[:n]
    whole = _gram(a)
    b = _cholesky(whole - _gram(top))
    inverse = invert_upper(b)

    squared_norms = jnp.diagonal(whole).real
    inflation = jnp.sum(squared_norms[:, None] * abs_square(inverse), axis=0)
    growth = jnp.sum(inflation[:, None] * abs_square(b), axis=0) / squared_norms
    # Every comparison is false for the NaN of an overflow, or of a failed Cholesky step.
    in_range = squared_norms > float(jnp.finfo(a.dtype).tiny) ** 0.5
    two_will_do = jnp.all(in_range & (jnp.maximum(growth, inflation) < _TWO_PASS_GROWTH**2))
    one_will_do = two_will_do & jnp.all(inflation < _ONE_PASS_GROWTH)

    def one_pass() -> tuple[jax.Array, jax.Array]:
        return _finish(top, a, b, inverse)

    def two_passes() -> tuple[jax.Array, jax.Array]:
        y = matmul(a, inverse).at[:n].set(0)
        correction = _cholesky(_gram(y))
        return _finish(top, y, matmul(correction, b), invert_upper(correction))

    route = two_will_do.astype(jnp.int32) + one_will_do.astype(jnp.int32)
    return jax.lax.switch(route, [lambda: _reflect(a), two_passes, one_pass])


def _finish(
    top: jax.Array, y: jax.Array, b: jax.Array, inverse: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Q and R, given that below its top rows `y @ inverse` is orthonormal, and times `b` is A."""
    n = len(top)
    small, r = _reflect(jnp.concatenate([top, b]))
    return matmul(y, matmul(inverse, small[n:])).at[:n].set(small[:n]), r


def _reflect(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    q, r = householder.factor(a[None], complete=False)
    return q[0], r[0]


def _gram(a: jax.Array) -> jax.Array:
    m, n = a.shape
    if m <= _LONGEST_SUM:
        return matmul(adjoint(a), a)
    whole = m - m % _LONGEST_SUM
    blocks = a[:whole].reshape(-1, _LONGEST_SUM, n)
    return matmul(adjoint(blocks), blocks).sum(axis=0) + _gram(a[whole:])


def _cholesky(gram: jax.Array) -> jax.Array:
    return adjoint(jax.lax.linalg.cholesky(gram, symmetrize_input=False))
