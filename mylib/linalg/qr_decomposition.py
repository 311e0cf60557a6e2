"""The QR decomposition."""

import functools
from typing import Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mylib._core import meshes
from mylib.linalg._matrices import identity_like, over_batch
from mylib.linalg._primitive import as_matrices, primitive, to_float
from mylib.linalg._qr import cholesky, householder
from mylib.linalg._qr.pullback import pullback


class QRResult(NamedTuple):
    """Orthonormal columns, and an upper triangular matrix with a real diagonal."""

    Q: jax.Array
    R: jax.Array


def _factor(batch: jax.Array, complete: bool) -> tuple[jax.Array, jax.Array]:
    if cholesky.is_tall(batch) and not complete:
        return cholesky.factor(batch)
    return householder.factor(batch, complete)


def _value(a: jax.Array, complete: bool, mask: None) -> QRResult:
    return QRResult(*over_batch(functools.partial(_factor, complete=complete), a))


def _pullback(ct: QRResult, a: jax.Array, out: QRResult, complete: bool, mask: None) -> jax.Array:
    return pullback(*out, *ct)


_QR = primitive(_value, _pullback)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _qr(a: jax.Array, mode: str, forward_mode: bool) -> QRResult | jax.Array:
    wide, restore = to_float(a)
    *batch, m, n = a.shape
    k = m if mode == "complete" else min(m, n)
    if a.size == 0:
        q = identity_like(jnp.zeros((*batch, m, k), wide.dtype))
        r = jnp.zeros((*batch, k, n), wide.dtype)
    else:
        # Q's rows lie where those of A do, and R is whole on each device that has the matrix.
        like = QRResult._make(
            [meshes.resized(wide, (*batch, m, k)), meshes.resized(wide, (*batch, k, n), 2)]
        )
        q, r = meshes.with_auto_axes(lambda a: _QR(a, k > n, forward_mode), wide, like=like)
    return restore(r) if mode == "r" else QRResult(restore(q), restore(r))


@overload
def qr(a: ArrayLike, mode: Literal["r"], *, forward_mode: bool = False) -> jax.Array: ...
@overload
def qr(
    a: ArrayLike, mode: Literal["reduced", "complete"] = "reduced", *, forward_mode: bool = False
) -> QRResult: ...
def qr(a: ArrayLike, mode: str = "reduced", *, forward_mode: bool = False) -> QRResult | jax.Array:
    """Factors each matrix as `Q @ R`, with the shapes and signs of `numpy.linalg.qr`.

    The derivative does not exist where a column depends on those before it, to within rounding,
    and the gradient is then NaN. The last column of a real square matrix may be dependent, as may
    a real wide one's from the m-th on, and a complex wide one's after the m-th.

    Args:
      a: Matrices of shape (..., m, n). Half precision and integers are computed in float32.
      mode: With k = min(m, n), "reduced" gives Q of (m, k) and R of (k, n), "complete" gives Q of
        (m, m) and R of (m, n), and "r" gives the reduced R alone.
      forward_mode: Allow `jax.jvp` and `jax.jacfwd`. `jax.hessian` works without it.

    >>> q, r = mylib.linalg.qr(jnp.array([[3.0], [4.0]]))
    >>> r.round(4)
    Array([[-5.]], dtype=float32)
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f'qr: mode must be "reduced", "complete" or "r", but it is {mode!r}.')
    return _qr(as_matrices("qr", a), mode, forward_mode)
