"""Keeping an optimizer's moments in 8 bits."""

import functools
import zlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from mylib._core import checks, dtypes, meshes, paths
from mylib._core.compiler import opaque
from mylib._core.types import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    Updates,
)
from mylib._engine import census, ownership, placement, staging
from mylib._engine.slots import advance_count
from mylib.low_precision import _blocks, _codes
from mylib.low_precision._noise import scramble

_MEANS = ("mu", "trace", "m", "m1", "m2", "exp_avg", "grad_sum")
_SQUARES = ("nu", "nu_max", "n", "e_g", "e_x", "exp_avg_sq", "sum_of_squares")
# Where a name means something else. A centred variance is a difference, which 8 bits would swamp.
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "FactoredState": {"v": np.uint8},
    "ScaleByAdanState": {"v": np.int8, "g": np.int8},
    "ScaleBySM3State": {"nu": np.int8, "mu": None},
    "SophiaState": {"nu": None},
    "ScaleByRStdDevState": {"mu": None, "nu": None},
    "ScaleByRStdDevWithCountState": {"mu": None, "nu": None},
}


class QuantizedState(NamedTuple):
    """The step, the optimizer's state with codes in place of moments, and their scales by path."""

    count: jax.Array  # type: ignore[assignment]
    inner_state: OptState
    scales: dict[str, jax.Array]


def quantized(
    tx: GradientTransformation,
    *,
    min_size: int = 4096,
    means: Collection[str] = (),
    squares: Collection[str] = (),
) -> GradientTransformationExtraArgs:
    """Stores `tx`'s large moments in a byte an entry, with a scale for each block of 64.

    Rounding is stochastic, so a slow average does not stall, and is the same in every run. Small
    leaves, factors and copies of the weights stay as they are. Dettmers et al., 2021,
    arXiv:2110.02861.

    Args:
      tx: A transformation from any library. Its moments are known by their fields' names.
      min_size: Arrays with fewer entries are left alone.
      means: More names of fields that average gradients, for an optimizer of your own.
      squares: More names of fields that average or sum squares.

    >>> state = mylib.quantized(mylib.adam(1e-3)).init(jnp.zeros((64, 128)))
    >>> state.inner_state[0].nu.dtype, state.scales["0/nu"].shape
    (dtype('uint8'), (8, 16))
    """
    checks.transformation("tx", tx)
    checks.non_negative(min_size=min_size)
    kinds: dict[str, Any] = dict.fromkeys([*_MEANS, *_names(means)], np.int8)
    kinds |= dict.fromkeys([*_SQUARES, *_names(squares)], np.uint8)

    def first_state(params: Params) -> OptState:
        state = tx.init(params)
        count = jnp.zeros((), jnp.int32)
        chosen = _choose(state, kinds, max(min_size, _blocks.BLOCK_SIZE))
        _report(state, chosen, params)
        return QuantizedState(count, *_encode(state, chosen, None))

    def init(params: Params) -> OptState:
        return placement.compiled_init(GradientTransformation(first_state, tx.update), params)

    def bind(updates: Updates, state: OptState, bind_member: staging.BindMember) -> staging.Step:
        staging.require_state("quantized", QuantizedState, state)
        outline = _map_named(
            lambda codes, _: jax.ShapeDtypeStruct(codes.shape, jnp.float32), *state[1:]
        )
        return Partial(_step, bind_member(tx, updates, outline))

    return staging.composite(init, [tx], bind)


def quantize_state(state: OptState, like: OptState) -> OptState:
    """Converts a plain state for the same optimizer with `quantized` around it, or around a part.

    Args:
      state: The plain optimizer's.
      like: The other optimizer's first state, or its `jax.eval_shape`.
    """

    def convert(target: Any, plain: Any) -> Any:
        if not _is_quantized(target):
            return plain
        count = jnp.zeros((), jnp.int32)
        return QuantizedState(count, *_encode(plain, _code_dtypes(target), None))

    parts, structure = paths.flatten(like, keep=_is_quantized)
    plain = paths.align(structure, state, names=("like", "state"))
    for target, own in zip(parts, plain, strict=True):
        if _is_quantized(target):
            paths.align(jax.tree.structure(target.inner_state), own, names=("like", "state"))
    return structure.unflatten(map(convert, parts, plain))


def dequantize_state(state: OptState) -> OptState:
    """Converts a state for the same optimizer without `quantized`. The moments become float32."""
    return jax.tree.map(
        lambda x: _decode(x) if _is_quantized(x) else x, state, is_leaf=_is_quantized
    )


def _names(names: Collection[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _is_quantized(node: Any) -> bool:
    return isinstance(node, QuantizedState)


def _choose(state: OptState, kinds: Mapping[str, Any], min_size: int) -> dict[str, np.dtype]:
    """The dtype of the codes for each array that is to have them, by name."""

    def is_record(node: Any) -> bool:
        return isinstance(node, tuple) and hasattr(node, "_fields")

    def visit(prefix: tuple, tree: Any, kind: Any) -> None:
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_record):
            place = (*prefix, *path)
            if is_record(node):
                own = {**kinds, **_EXCEPTIONS.get(type(node).__name__, {})}
                for field, value in zip(node._fields, node, strict=True):
                    # The parameters may be records too, whose fields say nothing.
                    visit((*place, jax.tree_util.GetAttrKey(field)), value, kind or own.get(field))
            elif kind and _is_worth_it(node, min_size) and not ownership.is_stacked(place):
                chosen[paths.name_of(place)] = np.dtype(kind)

    chosen: dict[str, np.dtype] = {}
    visit((), state, None)
    return chosen


def _report(state: OptState, chosen: Collection[str], params: Params) -> None:
    shapes = {
        paths.name_of(path): jnp.shape(x)
        for path, x in jax.tree.leaves_with_path(params)
        if dtypes.is_array(x)
    }
    places = [path for path, _ in jax.tree.leaves_with_path(state) if paths.name_of(path) in chosen]
    owners = {ownership.owner(path, 1, shapes) for path in places}
    census.report("8-bit", {name: 0 for name in owners if name is not None})


def _is_worth_it(leaf: Any, min_size: int) -> bool:
    narrow = (jnp.float32, jnp.bfloat16, jnp.float16)
    return getattr(leaf, "dtype", np.dtype(object)) in narrow and leaf.size >= min_size


def _code_dtypes(state: QuantizedState) -> dict[str, np.dtype]:
    index, leaves, _ = paths.flatten_by_name(state.inner_state)
    return {name: leaves[index[name]].dtype for name in state.scales}


def _map_named(function: Any, tree: OptState, named: Mapping[str, Any]) -> OptState:
    index, leaves, structure = paths.flatten_by_name(tree)
    for name, value in named.items():
        leaves[index[name]] = function(leaves[index[name]], value)
    return structure.unflatten(leaves)


def _decode(state: QuantizedState) -> OptState:
    return _map_named(_decode_leaf, state.inner_state, state.scales)


def _encode(
    state: OptState, chosen: Mapping[str, np.dtype], count: jax.Array | None
) -> tuple[OptState, dict[str, jax.Array]]:
    index, leaves, structure = paths.flatten_by_name(state)
    scales = {}
    for name, dtype in chosen.items():
        salt = np.uint32(zlib.crc32(name.encode()))
        leaves[index[name]], scales[name] = _encode_leaf(leaves[index[name]], dtype, count, salt)
    return structure.unflatten(leaves), scales


@jax.jit
def _decode_leaf(codes: jax.Array, scales: jax.Array) -> jax.Array:
    return meshes.automatically(_codes.decode, codes, scales, like=codes)


@functools.partial(jax.jit, static_argnums=1)
def _encode_leaf(
    x: jax.Array, dtype: np.dtype, count: jax.Array | None, salt: jax.Array
) -> tuple[jax.Array, jax.Array]:
    seed = None if count is None else scramble(scramble(count.astype(jnp.uint32)) + salt)
    if count is None:
        x += opaque(0, x.dtype)  # XLA would take seconds to encode a constant while compiling.
    like = x, meshes.resized(x, _blocks.grid_shape(x.shape))
    return meshes.automatically(lambda x, seed: _codes.encode(x, dtype, seed), x, seed, like=like)


def _step(
    inner: staging.Step,
    updates: Updates,
    state: QuantizedState,
    params: Params,
    extra: staging.Extra,
) -> tuple[Updates, QuantizedState]:
    updates, new = inner(updates, _decode(state), params, extra)
    count = advance_count(state.count)
    return updates, QuantizedState(count, *_encode(new, _code_dtypes(state), count))
