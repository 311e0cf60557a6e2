"""Showing a transformation the whole tree as one vector."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mylib._core import checks, dtypes, meshes, paths
from mylib._core.types import (
    EmptyState,
    GradientTransformation,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    Updates,
)
from mylib._engine import staging
from mylib.transforms.scaling import identity


def flatten(inner: GradientTransformation) -> GradientTransformationExtraArgs:
    """Runs `inner` on one vector that joins all the floating-point leaves.

    That compiles faster where there are many small leaves. Whatever `inner` does for each leaf,
    such as taking its norm, it now does for the whole tree. A missing gradient counts as zero.
    """
    checks.transformation("inner", inner)
    checked = identity()

    def init(params: Params) -> OptState:
        return inner.init(_join([x for x in jax.tree.leaves(params) if dtypes.is_inexact(x)]))

    def update(
        updates: Updates, state: OptState, params: Params = None, **extra_args: Any
    ) -> tuple[Updates, OptState]:
        try:
            grads, structure = paths.flatten(checked.update(updates, EmptyState(), params)[0])
        except ValueError as error:  # The inner state has not been looked at yet.
            raise ValueError(
                f"{error} flatten takes grads, state, params, in that order."
            ) from None
        leaves = grads if params is None else structure.flatten_up_to(params)
        used = [i for i, leaf in enumerate(leaves) if dtypes.is_inexact(leaf)]
        parts = [jnp.zeros_like(leaves[i]) if grads[i] is None else grads[i] for i in used]
        flat_params = None if params is None else _join([leaves[i] for i in used])
        flat, state = staging.call(inner, _join(parts), state, flat_params, extra_args)
        for i, part in zip(used, _split(flat, parts), strict=True):
            grads[i] = None if grads[i] is None else part
        return structure.unflatten(grads), state

    return GradientTransformationExtraArgs(init, update)


def _common_dtype(leaves: list[jax.Array]) -> np.dtype:
    return functools.reduce(dtypes.promoted, [x.dtype for x in leaves] or [np.dtype(np.float32)])


def _resharded(x: jax.Array, like: jax.Array | None = None) -> jax.Array:
    """On an Explicit mesh, `x` sharded as `like` is, or else whole on each device."""
    sharding = jax.typeof(x if like is None else like).sharding
    if not sharding.mesh.explicit_axes:
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.P()) if like is None else sharding)


@functools.partial(jax.jit, inline=True)
def _join(leaves: list[jax.Array]) -> jax.Array:
    dtype = _common_dtype(leaves)
    pieces = [dtypes.cast(_resharded(x), dtype).ravel() for x in leaves]
    return jnp.concatenate(pieces) if pieces else jnp.zeros(0, dtype)


@functools.partial(jax.jit, inline=True)
def _split(flat: jax.Array, parts: list[jax.Array]) -> list[jax.Array]:
    was_widened = flat.dtype != _common_dtype(parts)  # By the inner transformation, on purpose.
    mesh = meshes.mesh_of(parts)
    if mesh.auto_axes:  # Or a replicated leaf would inherit the vector's split.
        flat = jax.lax.with_sharding_constraint(flat, jax.NamedSharding(mesh, jax.P()))
    ends = itertools.accumulate(part.size for part in parts)
    pieces = []
    for part, end in zip(parts, ends, strict=True):
        piece = flat[end - part.size : end].reshape(part.shape)
        piece = piece if jnp.iscomplexobj(part) else piece.real
        piece = _resharded(piece if was_widened else dtypes.cast(piece, part.dtype), part)
        pieces.append(meshes.placed_like(piece, part))
    return pieces
