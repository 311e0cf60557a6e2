"""The inverse of upper triangular matrices."""

import jax
import jax.numpy as jnp

from mylib.linalg._matrices import (
    batch_last,
    identity_like,
    is_many_and_tiny,
    lapack,
    matmul,
    over_batch,
    total,
)


@jax.custom_jvp
def invert_upper(r: jax.Array) -> jax.Array:
    """The inverse of each matrix, which is not finite if its diagonal has a zero."""
    return over_batch(_invert_batch, r)


@invert_upper.defjvp
def _invert_upper_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    inverse = invert_upper(primals[0])
    return inverse, -matmul(matmul(inverse, jnp.triu(tangents[0])), inverse)


def _invert_batch(r: jax.Array) -> jax.Array:
    return batch_last(_substitute, r) if is_many_and_tiny(r) else lapack(_solve, r)


def _solve(r: jax.Array) -> jax.Array:
    return jax.lax.linalg.triangular_solve(r, identity_like(r), left_side=True)


def _substitute(r: jax.Array) -> jax.Array:
    size = len(r)
    identity = jnp.eye(size, dtype=r.dtype)[..., None]
    rows: dict[int, jax.Array] = {}
    for i in reversed(range(size)):
        known = [-r[i, j, None] * row for j, row in rows.items()]
        rows[i] = total([identity[i], *known]) / r[i, i, None]
    return jnp.stack([rows[i] for i in range(size)])
