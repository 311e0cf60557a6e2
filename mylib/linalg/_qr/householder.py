"""QR by Householder reflections, with LAPACK's signs. It is stable for any input."""

import functools

import jax
import jax.numpy as jnp

from mylib._core.compiler import computed_once
from mylib._core.moments import abs_square
from mylib.linalg._matrices import batch_last, is_many_and_tiny, lapack, power_of_two_near, total


def factor(a: jax.Array, complete: bool) -> tuple[jax.Array, jax.Array]:
    """Q and R for a batch."""
    if is_many_and_tiny(a):
        return batch_last(functools.partial(_unrolled, complete=complete), a)
    # Scaling a column leaves Q as it is. Without it, even LAPACK fails at extreme scales, as XLA
    # flushes subnormal numbers to zero.
    scale = power_of_two_near(jnp.max(jnp.abs(a), axis=1, keepdims=True))
    library_qr = functools.partial(jax.lax.linalg.qr, full_matrices=complete)
    q, r = lapack(library_qr, _times(a, 1 / scale), a.shape[1] if complete else 0)
    return q, _times(r, scale)


def _unrolled(a: jax.Array, complete: bool) -> tuple[jax.Array, jax.Array]:
    """The factors of `a[:, :, i]` for every `i`."""
    m, n, count = a.shape
    k = m if complete else min(m, n)
    scale = power_of_two_near(_largest(a))[None]
    r = _times(a, 1 / scale)
    reflections = []
    # A real column with one entry left is done, but a complex one has still to be made real.
    for j in range(min(n, m if jnp.iscomplexobj(a) else m - 1)):
        # A dependent column is all rounding error, and every use must see the same error.
        v, c = _reflection(computed_once(r[:, j]), j)
        r = _reflect(r, j, v, jnp.conj(c))
        reflections.append((j, v, c))
    q = jnp.broadcast_to(jnp.eye(m, k, dtype=a.dtype)[..., None], (m, k, count))
    for reflection in reversed(reflections):
        q = _reflect(q, *reflection)
    row, column = jnp.arange(k)[:, None, None], jnp.arange(n)[None, :, None]
    r = _times(r[:k], scale)
    return q, jnp.where(row < column, r, jnp.where(row == column, r.real.astype(a.dtype), 0))


def _reflection(x: jax.Array, j: int) -> tuple[jax.Array, jax.Array]:
    """`v` and `c` such that `I - v v^H / conj(c)` leaves `x` real at `j` and zero below."""
    is_done = functools.reduce(jnp.logical_and, x[j + 1 :] == 0, x[j].imag == 0)[None]
    x = _times(x, 1 / power_of_two_near(_largest(x[j:]))[None])
    head = x[j, None]
    length = jnp.sqrt(total(abs_square(x[j:])))[None]
    target = -jnp.copysign(length, head.real).astype(x.dtype)
    row = jnp.arange(len(x))[:, None]
    v = jnp.where(row == j, head - target, x) / (head - target)
    return jnp.where(is_done | (row < j), 0, v), jnp.where(is_done, 1, target / (target - head))


def _reflect(a: jax.Array, j: int, v: jax.Array, c: jax.Array) -> jax.Array:
    along_v = total(jnp.conj(v[i, None]) * a[i] for i in range(j, len(a)))
    return a - v[:, None] * (along_v / c)[None]


def _largest(a: jax.Array) -> jax.Array:
    return functools.reduce(jnp.maximum, (jnp.abs(row) for row in a))


def _times(a: jax.Array, factor: jax.Array) -> jax.Array:
    return a * factor.astype(a.dtype)
