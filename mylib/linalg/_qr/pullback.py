"""The derivative of the QR decomposition.

With dQ = Q W, where W is skew-Hermitian, dA = dQ R + Q dR gives dR = Q^H dA - W R. That dR is
triangular with a real diagonal fixes W, from the lower triangle of Q^H dA R^-1.
"""

import jax
import jax.numpy as jnp

from mylib.linalg._matrices import adjoint, identity_like, matmul
from mylib.linalg._triangular import invert_upper, nan_if_dependent


def pullback(q: jax.Array, r: jax.Array, q_bar: jax.Array, r_bar: jax.Array) -> jax.Array:
    """The cotangent of A from those of Q and R, in any mode."""
    m, n = q.shape[-2], r.shape[-1]
    k = min(m, n)
    # JAX's cotangents are the conjugates of the gradients that the algebra is written for.
    q_bar, r_bar = jnp.conj(q_bar), jnp.conj(r_bar)
    if q.shape[-1] > k:
        q_bar = _fold_extra_columns(q, q_bar, k)
        q, r, r_bar = q[..., :k], r[..., :k, :], r_bar[..., :k, :]

    r_bar = jnp.triu(r_bar)
    projected = matmul(adjoint(q), q_bar)
    w_bar = projected - matmul(r_bar, adjoint(r))
    skew = w_bar - adjoint(w_bar)
    lower = jnp.tril(skew, -1)
    leading = r[..., :k]
    if jnp.iscomplexobj(q):
        lower += skew * identity_like(skew) / 2
    elif m == k:
        # The last column of `lower` is zero, so the last pivot is not needed and may be zero.
        is_last = jax.lax.broadcasted_iota(int, leading.shape, leading.ndim - 1) == k - 1
        leading = jnp.where(is_last, identity_like(leading), leading)
    inverse = invert_upper(leading)
    lower, inverse = lower * nan_if_dependent(leading, inverse), adjoint(inverse)

    if m > k:
        a_bar = matmul(q, r_bar + matmul(lower - projected, inverse)) + matmul(q_bar, inverse)
    else:
        padding = [(0, 0)] * (r.ndim - 1) + [(0, n - k)]
        a_bar = matmul(q, r_bar + jnp.pad(matmul(lower, inverse), padding))
    return jnp.conj(a_bar)


def _fold_extra_columns(q: jax.Array, q_bar: jax.Array, n: int) -> jax.Array:
    """A cotangent for Q's first n columns that also accounts for the others, which follow them.

    The others are a product of the same reflections, so W22 = W21 Z^H - Z W21^H - Z W11 Z^H.
    """
    q1, q2, q1_bar, q2_bar = q[..., :n], q[..., n:], q_bar[..., :n], q_bar[..., n:]
    z = _normalised_reflectors(q1)[..., n:, :]
    v, v_bar = matmul(q2, z), matmul(q2_bar, z)
    across = matmul(adjoint(q2), v_bar) - matmul(adjoint(q2_bar), v + q1)
    return q1_bar + matmul(q2, across) - matmul(q1, matmul(adjoint(v), v_bar))


def _normalised_reflectors(q1: jax.Array) -> jax.Array:
    """[I; Z] = Y Y1^-1 for the Householder vectors Y, by column elimination of I - Q1 = Y U."""
    identity = identity_like(q1)
    columns = jnp.arange(q1.shape[-1]).reshape((1,) * (q1.ndim - 1) + (-1,))

    def eliminate(w: jax.Array, j: jax.Array) -> tuple[jax.Array, None]:
        pivot = w[..., j, j][..., None]
        # The pivot is the reflection's tau: from 1 to 2, or 0 if the column needed none.
        reflects = pivot.real > 0.5
        y = jnp.where(reflects, w[..., j] / jnp.where(reflects, pivot, 1), identity[..., j])
        return jnp.where(columns == j, y[..., None], w - y[..., None] * w[..., j, None, :]), None

    return jax.lax.scan(eliminate, identity - q1, columns.ravel())[0]
