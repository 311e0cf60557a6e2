"""GaLore. Zhao et al., 2024, arXiv:2403.03507."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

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
from mylib._engine import Extra, counter, labels, wrapper
from mylib._engine.branching import either
from mylib._engine.execution import Step
from mylib._engine.layout import MIGRATE
from mylib._engine.views import View
from mylib._engine.wrappers import member
from mylib.contrib._parts import as_matrix_axes
from mylib.linalg._matrices import adjoint, lapack, matmul, over_batch
from mylib.optimizers import scale_by_adam
from mylib.routing import MatrixAxes
from mylib.transforms import add_decayed_weights, chain, scale_by_learning_rate

_NUMBERS = "weight_dimension_numbers"


class GaLoreDimensionNumbers(NamedTuple):
    """The axes of a parameter that make up the rows of a matrix, and those of its columns."""

    reduction_axis: Sequence[int] | int = 0
    output_axis: Sequence[int] | int = 1


class GaLoreState(NamedTuple):
    """The number of steps, the state of the base optimizer, and each matrix's subspace."""

    count: jax.Array  # type: ignore[assignment]
    base_optimizer_state: OptState
    projector: Tree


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
        return matmul(adjoint(basis), matrix) if self.is_tall else matmul(matrix, basis)

    def lift(self, small: jax.Array, basis: jax.Array) -> jax.Array:
        return self.view.unstack(
            matmul(*(basis, small) if self.is_tall else (small, adjoint(basis)))
        )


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
    axes = as_matrix_axes(weight_dimension_numbers)
    axes, create = None if axes is None else labels.constant(_NUMBERS, axes), member(base).init

    def first_base_state(params: Params) -> OptState:
        leaves, structure = paths.flatten(params)
        pairs = zip(leaves, _layouts(axes, int(rank), params), strict=True)
        return create(
            structure.unflatten(_zeros(x, to.small_shape) if to else x for x, to in pairs)
        )

    def first_bases(params: Params) -> Tree:
        leaves, structure = paths.flatten(params)
        pairs = zip(leaves, _layouts(axes, int(rank), params), strict=True)
        return structure.unflatten(to and _zeros(x, to.basis_shape) for x, to in pairs)

    state = GaLoreState(counter(), first_base_state, first_bases)  # type: ignore[arg-type]
    settings: dict[str, Any] = dict(
        base=base, axes=axes, rank=int(rank), gap=1.0 * update_proj_gap, scale=scale
    )
    return wrapper(_scale_by_galore, state, kind="rule", compiled=True, **settings)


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


def _scale_by_galore(
    updates: Updates,
    state: GaLoreState,
    params: Params,
    extra: Extra,
    *,
    base: Step,
    axes: MaskOrFn | None,
    rank: int,
    gap: jax.Array,
    scale: jax.Array,
) -> tuple[Updates, GaLoreState]:
    (grads, structure), layouts = paths.flatten(updates), _layouts(axes, rank, updates)
    stored = paths.align(structure, state.projector, names=("updates", "state.projector"))
    active = {i: x for i, x in enumerate(layouts) if x is not None and dtypes.is_inexact(grads[i])}
    for i, layout in active.items():
        if jnp.shape(stored[i]) != layout.basis_shape:
            raise ValueError(
                f"scale_by_galore: the state has no projector of rank {layout.rank} for the "
                f"gradient at {layout.view.name}, of shape {layout.view.shape}. Use the rank, the "
                f"dimension numbers and the parameters that the state was made with. {MIGRATE}"
            )
    precision = {i: dtypes.wide(grads[i].dtype, stored[i].dtype) for i in active}
    old = {i: stored[i] for i in active}

    def refreshed() -> tuple[None, dict[int, jax.Array]]:
        # Widened in the branch, whose operands are stored.
        wide = {i: grads[i].astype(precision[i]) for i in active}
        return None, {
            i: _replicated(active[i].basis, g).astype(old[i].dtype) for i, g in wide.items()
        }

    is_due = (state.count - 1) % jnp.asarray(gap, state.count.dtype) == 0
    _, bases = either(is_due, old, refreshed, lambda: (None, old))

    def projected(leaves: list[Any]) -> Tree:
        return structure.unflatten(
            _replicated(active[i].project, x.astype(precision[i]), bases[i]) if i in active else x
            for i, x in enumerate(leaves)
        )

    if params is not None:
        params = projected(paths.align(structure, params, names=("updates", "params")))
    small, base_state = base(projected(grads), state.base_optimizer_state, params, **extra)
    results = structure.flatten_up_to(small)
    for i, layout in active.items():
        scaled = results[i] * jnp.asarray(scale, results[i].dtype)
        results[i] = meshes.with_auto_axes(layout.lift, scaled, bases[i], like=grads[i])
    projector = structure.unflatten(bases.get(i, kept) for i, kept in enumerate(stored))
    fields = dict(base_optimizer_state=base_state, projector=projector)
    return structure.unflatten(results), state._replace(**fields)


def _replicated(function: Callable[..., jax.Array], *args: jax.Array) -> jax.Array:
    return meshes.with_auto_axes(function, *args, like=np.zeros(()))


def _zeros(param: jax.Array, shape: tuple[int, int]) -> jax.Array:
    return meshes.varying_like(jnp.zeros(shape, dtypes.wide(jnp.result_type(param))), param)


def _layouts(axes: MaskOrFn | None, rank: int, tree: Tree) -> list[_Layout | None]:
    """How to project each leaf, or None."""
    found = jax.tree.leaves_with_path(tree, is_leaf=paths.is_none)
    if axes is None:
        chosen: list[Any] = [np.ndim(x) == 2 and MatrixAxes(0, 1) for _, x in found]
    else:
        chosen = labels.of_leaves(_NUMBERS, axes, tree, (False, MatrixAxes))
    return [
        _layout(paths.show(paths.plain(path)), x, own, rank)
        if own and dtypes.is_inexact(x) and np.ndim(x) > 1 and x.size
        else None
        for (path, x), own in zip(found, chosen, strict=True)
    ]


def _layout(name: str, leaf: jax.Array, axes: MatrixAxes, rank: int) -> _Layout:
    sides = axes.inputs, axes.outputs
    rows, columns = (tuple(i + leaf.ndim if i < 0 else i for i in side) for side in sides)
    if sorted(rows + columns) != list(range(leaf.ndim)):
        raise ValueError(
            f"weight_dimension_numbers has {axes} for {name}, of shape {leaf.shape}. Name each "
            "axis exactly once, or give None to leave the parameter whole."
        )
    view = View(name, leaf.shape, leaf.dtype, rows, columns)
    return _Layout(view, min(rank, *view.sides))
