"""Which matrices share a stack, and the record of that which a state keeps.

Factors are stored by stack, so nothing in them says whose they are. The record does. It is a dict
of keys alone, so it is part of the state's structure, is known while tracing, and gets into every
checkpoint.
"""

import ast
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import jax

from mylib._engine.layout import MIGRATE
from mylib._engine.views import View

# Where the record is among a state's factors. Format 1 has none, and is in order of name.
LAYOUT = "layout"

Record: TypeAlias = Mapping[str, Mapping[str, None]]


def in_order_of_name(views: Iterable[View]) -> tuple[View, ...]:
    """The order of a new state. Containers differ in how they order their leaves."""
    return tuple(sorted(views, key=lambda view: view.name))


def key_of(view: View) -> str:
    """The name of the stack that a view's matrices go in."""
    _, rows, columns = view.stack_shape
    return f"{rows}x{columns}_{view.dtype}"


def members_of(views: Iterable[View]) -> dict[str, list[View]]:
    """The members of each stack. Each part of a fused matrix is one."""
    stacks: dict[str, list[View]] = {}
    for view in views:
        for piece in view.pieces:
            stacks.setdefault(key_of(piece), []).append(piece)
    return stacks


def length(members: Iterable[View]) -> int:
    """The number of matrices."""
    return sum(view.stack_shape[0] for view in members)


def record_of(views: Iterable[View]) -> Record:
    """The record of views that are stacked in this order."""
    return {view.name: {repr({"place": i, **_axes(view)}): None} for i, view in enumerate(views)}


def read(record: Record) -> dict[str, dict[str, Any]]:
    """How each parameter was seen, as arguments for `View`, in the order of the stacks."""
    entries = {name: ast.literal_eval(*entry) for name, entry in record.items()}
    places = {name: entry.pop("place") for name, entry in entries.items()}
    return {name: entries[name] for name in sorted(entries, key=places.__getitem__)}


def as_stored(owner: str, views: tuple[View, ...], factors: Mapping[str, Any]) -> tuple[View, ...]:
    """The views in the order that `factors` has them in, which must be theirs."""
    if LAYOUT in factors:
        recorded, named = read(factors[LAYOUT]), {view.name: view for view in views}
        if lacking := sorted(named.keys() - recorded.keys()):
            raise ValueError(
                f"{owner}: the state has no factors for {lacking[0]!r}. {MIGRATE} Give it "
                "renamed={old: new} if that layer had another name."
            )
        for name, axes in recorded.items():
            if name not in named or axes != _axes(named[name]):
                now = f"now has {_axes(named[name])}" if name in named else "is not a matrix now"
                raise ValueError(
                    f"{owner}: the state has factors for {name!r} with {axes}, but it {now}. Use "
                    f"the routing and the block size that the state was made with. {MIGRATE}"
                )
        views = tuple(named[name] for name in recorded)
    for key, members in members_of(views).items():
        count = length(members)
        if key not in factors or any(len(x) != count for x in jax.tree.leaves(factors[key])):
            raise ValueError(
                f"{owner}: the state has no factors for {count} matrices of {key}, such as "
                f"{members[0].name!r}. Use the routing and the block size that the state was made "
                f"with. {MIGRATE}"
            )
    return views


def _axes(view: View) -> dict[str, Any]:
    is_cut = any(piece.cuts != (1, 1) for piece in view.pieces)
    fields = dataclasses.asdict(view)
    sizes = {name: tuple(map(int, fields[name])) for name in ("inputs", "outputs", "parts")}
    return sizes | {"block_size": view.block_size if is_cut else None}
