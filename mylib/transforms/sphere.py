"""Holding weight matrices at the norm that they started with."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mylib._core import checks, dtypes, paths
from mylib._core.arrays import reciprocal
from mylib._core.norms import length, scaled_norm
from mylib._core.types import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    MaskOrFn,
    Params,
    ScalarOrSchedule,
    Updates,
)
from mylib._engine import Extra, census, counter, each, hyperparameters, wrapper
from mylib._engine.views import View
from mylib.routing.deciding import views_of
from mylib.transforms.combining import chain


class HyperballState(NamedTuple):
    """The number of steps taken, and by path the norm of each matrix, with its axes kept as 1."""

    count: jax.Array  # type: ignore[assignment]
    radii: dict[str, jax.Array]


def hyperball(
    tx: GradientTransformation, learning_rate: ScalarOrSchedule, *, routing: MaskOrFn | None = None
) -> GradientTransformationExtraArgs:
    """Moves each matrix on the sphere of its initial Frobenius norm `R`, in place of weight decay.

    With `u` for `tx`'s update, `W` goes to `R * unit(W + learning_rate * R * unit(u))`. Other
    parameters, and matrices that start at zero, take `u` as it is. Wen et al., 2025, "Fantastic
    pretraining optimizers and where to find them 2.1: Hyperball optimization".

    Args:
      tx: An optimizer. For matrices, only the direction of its updates matters.
      learning_rate: Each step's length, relative to the matrix.
      routing: Overrides which parameters are matrices, and their axes: the result of `find_roles`,
        a dict from path patterns to roles or `MatrixAxes`, or a tree of those. See docs/routing.md.
    """
    checks.transformation("tx", tx)
    checks.finite_or_schedule(learning_rate=learning_rate)

    def first_radii(params: Params) -> dict[str, jax.Array]:
        views = views_of(params, routing)
        index, leaves, _ = paths.flatten_by_name(params)
        radii = {view.name: _radius(leaves[index[view.name]], view) for view in views}
        census.report("hyperball", {}, views)
        return radii

    state = HyperballState(counter(), first_radii)  # type: ignore[arg-type]
    return chain(tx, wrapper(_hyperball, state, compiled=True, schedules=dict(rate=learning_rate)))


def _radius(param: jax.Array, view: View) -> jax.Array:
    return length(jnp.asarray(param), view.inputs + view.outputs)


def _direction(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """`x` over its norm along the axes, and 0 where that is 0."""
    scaled, scale = (jnp.expand_dims(part, axes) for part in scaled_norm([x], axes))
    return x * scale * reciprocal(scaled)


def _along_sphere(
    update: jax.Array, param: jax.Array, radius: jax.Array, *, rate: jax.Array
) -> jax.Array:
    axes = tuple(axis for axis, size in enumerate(radius.shape) if size == 1)
    param = dtypes.cast(param, update.dtype)
    moved = param + rate * radius * _direction(update, axes)
    return jnp.where(radius == 0, update, radius * _direction(moved, axes) - param)


def _hyperball(
    updates: Updates, state: HyperballState, params: Params, extra: Extra, **numbers: Any
) -> tuple[Updates, HyperballState]:
    index, leaves, structure = paths.flatten_by_name(updates)
    radii = {index[name]: radius for name, radius in state.radii.items() if name in index}
    if radii:
        if params is None:
            raise ValueError("hyperball needs the parameters. Call update(grads, state, params).")
        columns = (
            [column[i] for i in radii]
            for column in (leaves, structure.flatten_up_to(params), radii)
        )
        moved = each(_along_sphere, *columns, **hyperparameters.at_step(numbers, None))
        for i, update in zip(radii, moved, strict=True):
            leaves[i] = update
    return structure.unflatten(leaves), state
