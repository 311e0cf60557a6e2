"""Clipping each example's gradient before the sum over the batch, as differential privacy needs."""

import functools
import math

import jax
import jax.numpy as jnp

from mylib._core import checks, dtypes, paths
from mylib._core.slice_norms import scaled_slice_norms
from mylib._core.types import Scalar, Tree
from mylib.transforms.clipping import shrinking_factors


def per_example_global_norm_clip(grads: Tree, l2_norm_clip: Scalar) -> tuple[Tree, jax.Array]:
    """Limits each example's norm, taken over the whole tree, and sums the examples.

    Abadi et al., 2016, arXiv:1607.00133.

    Args:
      grads: A tree whose leaves have the examples along their first axis.
      l2_norm_clip: The largest norm that one example may contribute.

    Returns:
      The sums, and the number of examples that were clipped.

    >>> mylib.per_example_global_norm_clip(jnp.array([[0.0, 8.0], [0.5, 0.0]]), 1.0)
    (Array([0.5, 1. ], dtype=float32), Array(1, dtype=int32))
    """
    checks.non_negative(l2_norm_clip=l2_norm_clip)
    leaves, structure = _batched("per_example_global_norm_clip", grads)
    sums, clipped = _clipped_sums(leaves, l2_norm_clip)
    return structure.unflatten(sums), clipped


def per_example_layer_norm_clip(
    grads: Tree, global_l2_norm_clip: Scalar, uniform: bool = True
) -> tuple[Tree, Tree]:
    """Limits each example's norm in each leaf, and sums the examples.

    McMahan et al., 2017, arXiv:1710.06963.

    Args:
      grads: A tree whose leaves have the examples along their first axis.
      global_l2_norm_clip: The root of the sum of the leaves' squared limits.
      uniform: True gives each leaf the same limit, and False a squared limit in proportion to its
        size.

    Returns:
      The sums, and for each leaf the number of examples that were clipped.
    """
    checks.non_negative(global_l2_norm_clip=global_l2_norm_clip)
    leaves, structure = _batched("per_example_layer_norm_clip", grads)
    sums, clipped = _clipped_sums_by_leaf(leaves, global_l2_norm_clip, bool(uniform))
    return structure.unflatten(sums), structure.unflatten(clipped)


def _batched(owner: str, grads: Tree) -> tuple[list[jax.Array], jax.tree_util.PyTreeDef]:
    leaves, structure = jax.tree.flatten(grads)
    for index, leaf in enumerate(leaves):
        if jnp.ndim(leaf) == 0 or leaf.shape[0] != leaves[0].shape[0]:
            raise ValueError(
                f"{owner} needs the same batch dimension first in every leaf, but "
                f"{paths.place(structure, index)} has shape {jnp.shape(leaf)} and the first leaf "
                f"{jnp.shape(leaves[0])}. Take per-example gradients with jax.vmap(jax.grad(...))."
            )
    return leaves, structure


@functools.partial(jax.jit, inline=True)
def _clipped_sums(leaves: list[jax.Array], limit: Scalar) -> tuple[list[jax.Array], jax.Array]:
    wide = {i: dtypes.widen(x) for i, x in enumerate(leaves) if dtypes.is_numeric(x)}
    sums = [jnp.zeros(x.shape[1:], jnp.int32) for x in leaves]  # What a `float0` leaf gets.
    if not wide:
        return sums, jnp.zeros((), jnp.int32)
    with jax.numpy_dtype_promotion("standard"):
        axes = {i: tuple(range(1, x.ndim)) for i, x in wide.items()}
        scaled, scale = scaled_slice_norms(list(wide.values()), list(axes.values()))
        factors = shrinking_factors(scaled, scale, limit)
        for i, x in wide.items():
            first, second = (jnp.expand_dims(f, axes[i]).astype(x.real.dtype) for f in factors)
            total = jnp.sum(x * first * second, 0)
            sums[i] = total.astype(leaves[i].dtype) if dtypes.is_inexact(leaves[i]) else total
        return sums, jnp.sum(scaled > limit * scale, dtype=jnp.int32)


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _clipped_sums_by_leaf(
    leaves: list[jax.Array], limit: Scalar, uniform: bool
) -> tuple[list[jax.Array], list[jax.Array]]:
    shares = [dtypes.is_numeric(x) * (1 if uniform else math.prod(x.shape[1:])) for x in leaves]
    results = [
        _clipped_sums([leaf], limit * math.sqrt(share / (sum(shares) or 1)))
        for leaf, share in zip(leaves, shares, strict=True)
    ]
    return [sums[0] for sums, _ in results], [clipped for _, clipped in results]
