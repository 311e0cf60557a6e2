"""Running matrix work on whatever mesh its arguments are on."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from mylib._core.types import Tree


def mesh_of(tree: Tree) -> AbstractMesh:
    """The mesh that the arrays are on, which is empty if they are on one device."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def fitted(spec: Any, shape: tuple[int, ...], mesh: Any) -> PartitionSpec:
    """`spec`, without the splits that do not divide `shape` evenly."""

    def fits(axes: Any, size: int) -> bool:
        names = axes if isinstance(axes, tuple) else [axes]
        return bool(axes) and size % math.prod(mesh.shape[name] for name in names) == 0

    return PartitionSpec(
        *(a if fits(a, size) else None for a, size in zip(spec, shape, strict=False))
    )


def resized(x: jax.Array, shape: tuple[int, ...], whole: int = 0) -> jax.ShapeDtypeStruct:
    """The type of an array of another shape, laid out like `x` but for its `whole` last axes."""
    sharding = jax.typeof(x).sharding
    spec = fitted(sharding.spec, shape[: len(shape) - whole], sharding.mesh)
    return jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding.update(spec=spec))


def varying_like(tree: Tree, x: jax.Array) -> Tree:
    """Inside `shard_map`, marks the arrays as differing between devices wherever `x` does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    return jax.tree.map(lambda leaf: leaf + jnp.zeros_like(x, leaf.dtype, shape=()), tree)


def placed_like(new: jax.Array, old: jax.Array) -> jax.Array:
    """`new`, which on an Auto mesh the compiler will split along any axes that it splits `old`."""
    mesh = jax.typeof(old).sharding.mesh
    if not mesh.auto_axes or mesh.size == 1:
        return new
    # The operands of an elementwise operation are given one layout.
    return jnp.where(jax.lax.optimization_barrier(True), new, old.astype(new.dtype))


def automatically(function: Callable[..., Any], *args: Any, like: Tree) -> Any:
    """Leaves the layout inside `function` to the compiler. Its results are laid out as `like` is.

    On an Explicit mesh, a product over a sharded axis would otherwise be an error.
    """
    mesh = mesh_of(args)
    if not mesh.explicit_axes:
        return function(*args)
    layout = jax.tree.map(lambda x: NamedSharding(mesh, jax.typeof(x).sharding.spec), like)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=layout)(*args)


def divided(
    function: Callable[[Tree, Tree, Tree], Tree], moved: Tree, kept: Tree, common: Tree
) -> Tree:
    """Gives each device a share of some stacks of matrices.

    Args:
      function: Maps the three trees to a pair like `moved` and `kept`.
      moved: Stacks whose every matrix is spread over the devices.
      kept: Stacks that each device holds whole matrices of, if their number allows.
      common: What every device needs all of.
    """
    mesh = mesh_of(moved)
    axes, count = mesh.auto_axes, len(jax.tree.leaves(moved)[0])
    devices = math.prod(mesh.shape[axis] for axis in axes)
    if devices == 1:
        return function(moved, kept, common)

    def padded(x: jax.Array) -> jax.Array:
        # Copies of a real entry, since zeros need not be a valid state.
        return jnp.concatenate([x, jnp.repeat(x[:1], -count % devices, axis=0)])

    def sliced(x: jax.Array) -> jax.Array:
        # From here one all-to-all makes whole matrices. The compiler would gather the stack.
        side = 1 if x.shape[1] % devices == 0 else 2
        spec = fitted([None] * side + [axes], x.shape, mesh)
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    def exchange(moved: Tree, kept: Tree) -> tuple[Tree, Tree]:
        return jax.tree.map(sliced, moved), jax.tree.map(sliced, kept) if count % devices else kept

    share = PartitionSpec(axes)
    mapped = jax.shard_map(
        function,
        mesh=mesh,
        axis_names=set(axes),
        in_specs=(share, share, PartitionSpec()),
        out_specs=share,
    )
    results = mapped(*exchange(*jax.tree.map(padded, (moved, kept))), common)
    return jax.tree.map(lambda x: x[:count], exchange(*results))
