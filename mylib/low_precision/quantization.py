"""Keeping an optimizer's moments in 8 bits."""

import functools
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mylib._core import checks, dtypes, meshes, paths
from mylib._core.compiler import opaque
from mylib._core.types import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    Updates,
)
from mylib._engine import Extra, census, counter, ownership, placement, wrapper
from mylib._engine.execution import Step
from mylib._engine.wrappers import member
from mylib.low_precision import _blocks, _codes
from mylib.low_precision._derivatives import Tracked, instead_of, is_differentiated, untracked
from mylib.low_precision._noise import scramble
from mylib.low_precision._overwriting import after_matrices, in_turns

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
    scales: dict[str, Any]


def quantized(
    tx: GradientTransformation,
    *,
    min_size: int = 4096,
    means: Collection[str] = (),
    squares: Collection[str] = (),
    differentiable: bool = False,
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
      differentiable: Keeps float32 zeros beside each moment, which cost what was saved, to carry
        derivatives from step to step. Meta-gradients need it if they pass through `jit`, `scan` or
        `cond` on their way to `update`. Otherwise the zeros are added when they are needed.

    Returns:
      The transformation. Its state is a `QuantizedState`.

    >>> state = mylib.quantized(mylib.adam(1e-3)).init(jnp.zeros((64, 128)))
    >>> state.inner_state[0].nu.dtype, state.scales["0/nu"].shape
    (dtype('uint8'), (8, 16))
    """
    checks.transformation("tx", tx)
    checks.non_negative(min_size=min_size)
    kinds: dict[str, Any] = dict.fromkeys([*_MEANS, *_names(means)], np.int8)
    kinds |= dict.fromkeys([*_SQUARES, *_names(squares)], np.uint8)

    def first_state(params: Params) -> OptState:
        state = member(tx).init(params)
        chosen = _choose(state, params, kinds, max(min_size, _blocks.BLOCK_SIZE))
        _report(state, chosen, params)
        return _encode(state, chosen, None, differentiable)

    def init(params: Params) -> OptState:
        state = placement.compiled_init(GradientTransformation(first_state, tx.update), params)
        return state._replace(scales=np.zeros(())) if paths.is_stand_in(params) else state

    declared = QuantizedState._make([counter(), tx, init])
    coded = wrapper(_quantized, declared, kind="forwards", compiled=True, inner=tx)
    coded = coded._replace(init=init)
    return wrapper(_with_room_for_derivatives, coded, kind="forwards", inner=coded)


def _with_room_for_derivatives(
    updates: Updates, state: QuantizedState, params: Params, extra: Extra, *, inner: Step
) -> tuple[Updates, QuantizedState]:
    if not _is_tracked(state) and is_differentiated((updates, state, params)):
        zeros = {name: jnp.zeros_like(x, jnp.float32) for name, x in _codes_of(state).items()}
        state = state._replace(scales=jax.tree.map(Tracked, state.scales, zeros))
    return inner(updates, state, params, **extra)


def _quantized(
    updates: Updates, state: QuantizedState, params: Params, extra: Extra, *, inner: Step
) -> tuple[Updates, QuantizedState]:
    updates, new = inner(updates, _decode(state), params, **extra)
    updates, state = after_matrices(updates, _encode_like(state, new, state.count))
    return in_turns(updates, state, params)


def quantize_state(state: OptState, like: OptState) -> OptState:
    """Converts a plain state for the same optimizer with `quantized` around it, or around a part.

    Args:
      state: The plain optimizer's.
      like: The other optimizer's first state, or its `jax.eval_shape`.
    """

    def convert(target: Any, plain: Any) -> Any:
        return _encode_like(target, plain, None) if _is_quantized(target) else plain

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


def _choose(
    state: OptState, params: Params, kinds: Mapping[str, Any], min_size: int
) -> dict[str, np.dtype]:
    """The dtype of the codes for each array that is to have them, by name."""

    # The parameters may be NamedTuples too, whose fields say nothing.
    in_params = set(_node_types(jax.tree.structure(params)))

    def is_record(node: Any) -> bool:
        return isinstance(node, tuple) and hasattr(node, "_fields") and type(node) not in in_params

    def visit(prefix: tuple, tree: Any, kind: Any) -> None:
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_record):
            place = (*prefix, *path)
            if is_record(node):
                own = {**kinds, **_EXCEPTIONS.get(type(node).__name__, {})}
                for field, value in zip(node._fields, node, strict=True):
                    visit((*place, jax.tree_util.GetAttrKey(field)), value, kind or own.get(field))
            elif kind and _is_worth_it(node, min_size) and not ownership.is_stacked(place):
                chosen[paths.name_of(place)] = np.dtype(kind)

    chosen: dict[str, np.dtype] = {}
    visit((), state, None)
    return chosen


def _node_types(structure: Any) -> Iterator[type]:
    if node := structure.node_data():
        yield node[0]
    for child in structure.children():
        yield from _node_types(child)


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


def _is_tracked(state: QuantizedState) -> bool:
    return any(isinstance(scales, Tracked) for scales in state.scales.values())


def _codes_of(state: QuantizedState) -> dict[str, jax.Array]:
    index, leaves, _ = paths.flatten_by_name(state.inner_state)
    return {name: leaves[index[name]] for name in state.scales}


def _decode(state: QuantizedState) -> OptState:
    index, leaves, structure = paths.flatten_by_name(state.inner_state)
    for name, scales in state.scales.items():
        leaves[index[name]] = _decode_leaf(leaves[index[name]], scales)
    return structure.unflatten(leaves)


def _encode_like(like: QuantizedState, state: OptState, count: jax.Array | None) -> QuantizedState:
    chosen = {name: codes.dtype for name, codes in _codes_of(like).items()}
    return _encode(state, chosen, count, _is_tracked(like))


def _encode(
    state: OptState, chosen: Mapping[str, np.dtype], count: jax.Array | None, is_tracked: bool
) -> QuantizedState:
    """Rounds at random, as seeded by `count`. Without one it rounds to nearest, for step 0."""
    index, leaves, structure = paths.flatten_by_name(state)
    scales: dict[str, Any] = {}
    for name, dtype in chosen.items():
        x, salt = leaves[index[name]], np.uint32(zlib.crc32(name.encode()))
        leaves[index[name]], scales[name] = _encode_leaf(x, dtype, is_tracked, count, salt)
    count = jnp.zeros((), jnp.int32) if count is None else count
    return QuantizedState(count, structure.unflatten(leaves), scales)


@jax.jit
def _decode_leaf(codes: jax.Array, scales: jax.Array | Tracked) -> jax.Array:
    if isinstance(scales, Tracked):
        return _decode_leaf(codes, scales.scales) + scales.zeros
    return meshes.with_auto_axes(_codes.decode, codes, scales, like=codes)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _encode_leaf(
    x: jax.Array, dtype: np.dtype, is_tracked: bool, count: jax.Array | None, salt: jax.Array
) -> tuple[jax.Array, jax.Array | Tracked]:
    seed = None if count is None else scramble(scramble(count.astype(jnp.uint32)) + salt)
    if count is None:
        x += opaque(0, x.dtype)  # XLA would take seconds to encode a constant while compiling.
    codes, scales = meshes.with_auto_axes(
        lambda x, seed: _codes.encode(x, dtype, seed),
        x if is_tracked else untracked(x),
        seed,
        like=(x, meshes.resized(x, _blocks.grid_shape(x.shape))),
    )
    if is_tracked:
        return codes, Tracked(scales, instead_of(x, jnp.zeros_like(x, jnp.float32)))
    return codes, scales
