"""The memory that an optimizer's step needs beyond its arguments, as the compiler plans it."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from mylib._core import dtypes
from mylib._core.types import GradientTransformation, OptState, Params, Updates
from mylib._engine import placement
from mylib.transforms import apply_updates


def temporary_bytes(tx: GradientTransformation, params: Params, extra: Mapping[str, Any]) -> int:
    """From `memory_analysis` of `update` and `apply_updates`, with donated parameters and state."""
    params = jax.tree.map(_abstract, params)
    state, layout = placement.abstract_state(tx, params), None
    mesh = next((x.sharding.mesh for x in jax.tree.leaves(params) if x.sharding), None)
    if mesh is not None:
        shardings = placement.state_shardings(tx, params)
        state = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), state, shardings)
        layout = jax.tree.map(lambda x: x.sharding, params), shardings
    functions = {name: value for name, value in extra.items() if callable(value)}

    def step(params: Params, state: OptState, grads: Updates, arrays: dict) -> tuple:
        updates, state = tx.update(grads, state, params, **arrays, **functions)
        return apply_updates(params, updates), state

    arrays = {name: value for name, value in extra.items() if name not in functions}
    compiled = jax.jit(step, donate_argnums=(0, 1), out_shardings=layout)
    with jax.set_mesh(mesh) if isinstance(mesh, Mesh) else contextlib.nullcontext():
        analysis: Any = compiled.lower(params, state, params, arrays).compile().memory_analysis()
    return analysis.temp_size_in_bytes


def _abstract(leaf: Any) -> jax.ShapeDtypeStruct | None:
    if not dtypes.is_array(leaf):
        return None
    sharding = getattr(leaf, "sharding", None)
    on_mesh = sharding if isinstance(sharding, NamedSharding) else None
    return jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf), sharding=on_mesh)
