"""GaLore. Zhao et al., 2024, arXiv:2403.03507."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from mylib._core import checks, dtypes, meshes, paths
from mylib._core.types import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    MaskOrFn,
    OptState,
    Params,
    Scalar,
    ScalarOrSchedule,
    Tree,
    Updates,
)
from mylib._engine import staging
from mylib._engine.slots import advance_count
from mylib._engine.views import View
from mylib.linalg._matrices import adjoint, lapack, over_batch
from mylib.optimizers import scale_by_adam
from mylib.transforms import add_decayed_weights, chain, scale_by_learning_rate
from mylib.transforms._wrapping import either


class GaLoreDimensionNumbers(NamedTuple):
    """The axes of a parameter that make up the rows of a matrix, and those of its columns."""

    reduction_axis: Sequence[int] | int = 0
    output_axis: Sequence[int] | int = 1


class GaLoreState(NamedTuple):
    """The number of steps, the state of the base optimizer, and each matrix's subspace."""

    count: jax.Array  # type: ignore[assignment]
    base_optimizer_state: OptState
    projector: Tree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Layout:
    """One parameter as a matrix, whose longer side is cut down to `rank`."""

    view: View
    rank: int

    @property
    def is_tall(self) -> bool:
        return self.view.sides[0] >= self.view.sides[1]

    @property
    def small_shape(self) -> tuple[int, int]:
        shorter = min(self.view.sides)
        return (self.rank, shorter) if self.is_tall else (shorter, self.rank)

    @property
    def basis_shape(self) -> tuple[int, int]:
        return max(self.view.sides), self.rank

    def basis(self, grad: jax.Array) -> jax.Array:
        """The leading singular vectors on the longer side. They have no derivative at a tie."""
        svd = functools.partial(jnp.linalg.svd, full_matrices=False)
        matrix = jax.lax.stop_gradient(self.view.stack(grad)[0])
        u, _, vh = over_batch(functools.partial(lapack, svd), matrix)
        return (u if self.is_tall else adjoint(vh))[:, : self.rank]

    def project(self, x: jax.Array, basis: jax.Array) -> jax.Array:
        matrix = self.view.stack(x)[0]
        return adjoint(basis) @ matrix if self.is_tall else matrix @ basis

    def lift(self, small: jax.Array, basis: jax.Array) -> jax.Array:
        return self.view.unstack(basis @ small if self.is_tall else small @ adjoint(basis))


def scale_by_galore(
    rank: int = 128,
    update_proj_gap: int = 200,
    scale: Scalar = 1.0,
    base_optimizer: GradientTransformation | None = None,
    weight_dimension_numbers: Tree | Callable[[Params], Tree] | None = None,
) -> GradientTransformationExtraArgs:
    """Runs an optimizer on low-rank projections of the matrices, so that its state is small.

    With `P` the gradient's leading singular vectors on its longer side, a tall matrix gets
    `scale * P @ base(P.T @ g)`, and a wide one the transpose of that. Other leaves get `base(g)`.
    Meta-gradients take `P` as constant.

    Args:
      rank: The number of singular vectors, if the matrix has that many.
      update_proj_gap: `P` is found at steps 0, `update_proj_gap`, and so on.
      scale: Multiplies the updates of the projected leaves.
      base_optimizer: A transformation with no learning rate; by default `scale_by_adam()`. If it
        reads the parameters, it gets them projected too.
      weight_dimension_numbers: A `GaLoreDimensionNumbers`, a tree of them with None for leaves not
        to project, or a function from the parameters to either. By default, 2-D leaves are
        projected.
    """
    base = scale_by_adam() if base_optimizer is None else base_optimizer
    checks.positive_integer(rank=rank, update_proj_gap=update_proj_gap)
    checks.finite(scale=scale)
    checks.transformation("base_optimizer", base)
    layouts_of = functools.partial(_layouts, weight_dimension_numbers, int(rank))

    def init(params: Params) -> OptState:
        leaves, structure = paths.flatten(params)
        pairs = list(zip(leaves, layouts_of(params), strict=True))
        small = (x if layout is None else _zeros(x, layout.small_shape) for x, layout in pairs)
        bases = (None if layout is None else _zeros(x, layout.basis_shape) for x, layout in pairs)
        base_state = base.init(structure.unflatten(small))
        return GaLoreState(jnp.zeros((), jnp.int32), base_state, structure.unflatten(bases))

    def bind(updates: Updates, state: OptState, bind_member: staging.BindMember) -> staging.Step:
        staging.require_state("scale_by_galore", GaLoreState, state)
        (leaves, structure), layouts = paths.flatten(updates), layouts_of(updates)
        small = (
            g if layout is None else jax.ShapeDtypeStruct(layout.small_shape, g.dtype)
            for g, layout in zip(leaves, layouts, strict=True)
        )
        step = bind_member(base, structure.unflatten(small), state.base_optimizer_state)
        return Partial(_in_subspaces, step, layouts, update_proj_gap, scale)

    return staging.composite(init, [base], bind)


def galore(
    learning_rate: ScalarOrSchedule,
    rank: int = 128,
    update_proj_gap: int = 200,
    scale: Scalar = 1.0,
    base_optimizer: GradientTransformation | None = None,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn | None = None,
    weight_dimension_numbers: Tree | Callable[[Params], Tree] | None = None,
) -> GradientTransformationExtraArgs:
    """GaLore: `scale_by_galore`, weight decay where `mask` is true, then the learning rate."""
    return chain(
        scale_by_galore(rank, update_proj_gap, scale, base_optimizer, weight_dimension_numbers),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


def _in_subspaces(
    base: staging.Step,
    layouts: list[_Layout | None],
    gap: jax.Array,
    scale: jax.Array,
    updates: Updates,
    state: GaLoreState,
    params: Params,
    extra: staging.Extra,
) -> tuple[Updates, GaLoreState]:
    grads, structure = paths.flatten(updates)
    stored = paths.align(structure, state.projector, names=("updates", "state.projector"))
    active = {i: x for i, x in enumerate(layouts) if x is not None and grads[i] is not None}
    for i, layout in active.items():
        if jnp.shape(stored[i]) != layout.basis_shape:
            raise ValueError(
                f"scale_by_galore: the state has no projector of rank {layout.rank} for the "
                f"gradient at {layout.view.name}, of shape {layout.view.shape}. Use the rank, the "
                "dimension numbers and the parameters that the state was made with."
            )
    wide = {i: jnp.asarray(grads[i], dtypes.wide(grads[i].dtype, stored[i].dtype)) for i in active}

    old = {i: stored[i] for i in active}

    def refreshed() -> tuple[None, dict[int, jax.Array]]:
        return None, {
            i: _replicated(active[i].basis, g).astype(old[i].dtype) for i, g in wide.items()
        }

    is_due = state.count % jnp.asarray(gap, state.count.dtype) == 0
    _, bases = either(is_due, old, refreshed, lambda: (None, old))

    def projected(leaves: list[Any]) -> Tree:
        return structure.unflatten(
            _replicated(active[i].project, x.astype(wide[i].dtype), bases[i]) if i in active else x
            for i, x in enumerate(leaves)
        )

    if params is not None:
        params = projected(paths.align(structure, params, names=("updates", "params")))
    small, base_state = base(projected(grads), state.base_optimizer_state, params, extra)
    results = structure.flatten_up_to(small)
    for i, layout in active.items():
        scaled = results[i] * jnp.asarray(scale, results[i].dtype)
        results[i] = meshes.automatically(layout.lift, scaled, bases[i], like=wide[i])
    projector = structure.unflatten(bases.get(i, kept) for i, kept in enumerate(stored))
    fields = dict(base_optimizer_state=base_state, projector=projector)
    return structure.unflatten(results), state._replace(count=advance_count(state.count), **fields)


def _replicated(function: Callable[..., jax.Array], *args: jax.Array) -> jax.Array:
    return meshes.automatically(function, *args, like=np.zeros(()))


def _zeros(param: jax.Array, shape: tuple[int, int]) -> jax.Array:
    return meshes.varying_like(jnp.zeros(shape, dtypes.wide(jnp.result_type(param))), param)


def _layouts(numbers: Any, rank: int, tree: Tree) -> list[_Layout | None]:
    """How to project each leaf, or None."""
    found, structure = jax.tree.flatten_with_path(tree, is_leaf=paths.is_none)
    if numbers is None:
        chosen = [GaLoreDimensionNumbers() if np.ndim(x) == 2 else None for _, x in found]
    else:
        chosen = _spread(numbers, tree, structure)
    return [
        _layout(paths.show(paths.plain(path)), x, axes, rank)
        if axes is not None and dtypes.is_inexact(x) and np.ndim(x) > 1 and x.size
        else None
        for (path, x), axes in zip(found, chosen, strict=True)
    ]


def _spread(numbers: Any, tree: Tree, structure: Any) -> list[GaLoreDimensionNumbers | None]:
    """The entry of `numbers` at or above each leaf. Places are matched by name, as for masks."""

    def is_entry(node: Any) -> bool:
        return node is None or getattr(node, "_fields", None) == GaLoreDimensionNumbers._fields

    # An Equinox module full of entries is callable too.
    if callable(numbers) and not any(map(is_entry, jax.tree.leaves(numbers, is_leaf=is_entry))):
        numbers = numbers(tree)
    entries = {paths.plain(p): x for p, x in jax.tree.leaves_with_path(numbers, is_leaf=is_entry)}
    chosen: list[Any] = []
    for path, leaf in zip(paths.paths_of(structure), structure.flatten_up_to(tree), strict=True):
        places = [(*path, "value"), *(path[:depth] for depth in range(len(path) + 1))]
        entry = next((entries[p] for p in places if p in entries), None if leaf is None else ...)
        if not is_entry(entry):
            raise ValueError(
                f"weight_dimension_numbers has {'nothing' if entry is ... else repr(entry)} for "
                f"{paths.show(path)}. Give each parameter a GaLoreDimensionNumbers, or None."
            )
        chosen.append(entry)
    return chosen


def _layout(name: str, leaf: jax.Array, axes: GaLoreDimensionNumbers, rank: int) -> _Layout:
    rows, columns = (
        tuple(i + leaf.ndim if i < 0 else i for i in np.atleast_1d(side).tolist()) for side in axes
    )
    if sorted(rows + columns) != list(range(leaf.ndim)):
        raise ValueError(
            f"weight_dimension_numbers has {axes} for {name}, of shape {leaf.shape}. Name each "
            "axis exactly once, or give None to leave the parameter whole."
        )
    view = View(name, leaf.shape, leaf.dtype, rows, columns)
    return _Layout(view, min(rank, *view.sides))
