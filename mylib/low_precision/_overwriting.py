"""Letting a CPU overwrite 8-bit state in place.

A weight's update and its new codes both come from the old codes. XLA's CPU compiler cannot know
which will be computed first, so it copies all the codes as the step starts. Here each group of
weights stores its half-precision updates, and only then are its codes written and the next group
begun.
"""

import collections
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp

from mylib._core import dtypes, paths
from mylib._core.types import OptState, Updates
from mylib._engine import ownership, turns
from mylib.low_precision._derivatives import instead_of

_GROUPS = 8
_SMALLEST_GROUP = 2**20  # In entries. Less would add to the compile time, and save nothing much.


def in_turns(updates: Updates, state: OptState) -> tuple[Updates, OptState]:
    """The same values, in an order that needs no copy of the codes."""
    found, state_structure = jax.tree.flatten_with_path(state)
    parts = [x for _, x in found]
    is_traced = any(isinstance(x, jax.core.Tracer) for x in parts)
    if not is_traced or jax.default_backend() != "cpu":
        return updates, state
    index, leaves, structure = paths.flatten_by_name(updates)
    halves = {name: leaves[i] for name, i in index.items() if dtypes.is_half(leaves[i])}
    codes = _codes_by_owner(found, {name: x.shape for name, x in halves.items()})
    total = sum(x.size for x in halves.values())
    if total <= _SMALLEST_GROUP:
        return updates, state

    def put(name: str, update: jax.Array, ready: jax.Array) -> None:
        leaves[index[name]] = update
        for i in codes[name]:
            parts[i] = turns.after(ready, parts[i])

    with_factors = {path[:i] for path, _ in found for i, key in enumerate(path) if ownership.is_stacked((key,))}
    own_order = [name for name, own in codes.items() if len(own) == 1 or any(found[own[0]][0][: len(r)] == r for r in with_factors)]
    for name in own_order:
        ready = turns.finished(halves[name])
        put(name, turns.after(ready, halves[name]), ready)
    groups = list(_groups({name: halves[name].size for name in codes if name not in own_order}, total))
    ready = turns.finished(next(x for x in parts if dtypes.is_numeric(x)))
    for names in groups:
        ready, stored = _stored(ready, [halves[name] for name in names])
        for name, update in zip(names, stored, strict=True):
            put(name, update, ready)
    return structure.unflatten(leaves), state_structure.unflatten(parts)


def _codes_by_owner(found: list, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, list[int]]:
    places = collections.defaultdict(list)
    for i, (path, x) in enumerate(found):
        if getattr(x, "dtype", None) in (jnp.dtype("int8"), jnp.dtype("uint8")):
            places[ownership.owner(path, x.ndim, shapes)].append(i)
    return {name: own for name, own in places.items() if name is not None}


def _groups(sizes: Mapping[str, int], total: int) -> Iterator[list[str]]:
    most, names, entries = max(total // _GROUPS, _SMALLEST_GROUP), [], 0
    for name, size in sizes.items():
        if names and entries + size > most:
            yield names
            names, entries = [], 0
        names.append(name)
        entries += size
    if names:
        yield names


def _stored(ready: jax.Array, updates: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
    """Computes the updates once `ready` is known, and gives a flag that is known after that."""
    # As integers, since the CPU compiler would widen half precision.
    bits = [turns.after(ready, jax.lax.bitcast_convert_type(x, jnp.uint16)) for x in updates]
    # This loop never runs, but what it would change has to be in memory.
    ready, bits = jax.lax.while_loop(
        lambda carry: ~carry[0], lambda carry: jax.tree.map(jnp.invert, carry), (ready, bits)
    )
    pairs = zip(updates, bits, strict=True)
    return ready, [instead_of(x, jax.lax.bitcast_convert_type(y, x.dtype)) for x, y in pairs]
