"""Spreading a training state over a mesh."""

from collections.abc import Callable
from typing import Any

import jax
from flax.training.train_state import TrainState
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import mylib


def make_mesh(data: int, model: int) -> Mesh:
    return jax.make_mesh((data, model), ("data", "model"), (AxisType.Auto,) * 2)


def sharded(param: jax.ShapeDtypeStruct, mesh: Mesh) -> jax.ShapeDtypeStruct:
    """A matrix's first axis is split over "data", which is FSDP, and its last over "model"."""
    spec = [None] * param.ndim
    for axis, name in ((0, "data"), (-1, "model")):
        if param.ndim > 1 and param.shape[axis] % mesh.shape[name] == 0:
            spec[axis] = name
    return param.update(sharding=NamedSharding(mesh, PartitionSpec(*spec)))


def shardings_of(create: Callable[[], TrainState], mesh: Mesh) -> Any:
    """A sharding for each array of the state that `create` would return."""
    state = jax.eval_shape(create)
    params = jax.tree.map(lambda param: sharded(param, mesh), state.params)
    return state.replace(
        step=NamedSharding(mesh, PartitionSpec()),
        params=jax.tree.map(lambda param: param.sharding, params),
        opt_state=mylib.state_shardings(state.tx, params),
    )
