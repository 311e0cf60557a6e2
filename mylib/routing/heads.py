"""Finds a model's output layers by their names, and by the sizes that the other layers read."""

import collections
import math
import re
from collections.abc import Mapping, Sequence

from mylib.routing import names
from mylib.routing.layouts import Layout, sides_of
from mylib.routing.leaves import Leaf
from mylib.routing.neighbours import Neighbours

Sides = Mapping[Leaf, tuple[int, int]]  # Each layer's numbers of inputs and of outputs.


def heads_of(
    layers: Mapping[Leaf, Layout | None], table: Leaf | None, model: Neighbours, gaps: list[Leaf]
) -> dict[Leaf, str]:
    """The output layers, each with what shows that it is one.

    Args:
      layers: The weights that are not tables.
      table: The largest table.
      model: All the leaves.
      gaps: The weights that another library's mask has hidden.
    """
    sides = {leaf: sides_of(leaf, layout) for leaf, layout in layers.items() if layout}
    unread = [leaf for leaf in _unread(sides) if leaf not in model.partners]
    heads = {leaf: "last layer of a head" for leaf in unread if names.is_inside_head(leaf)}
    for leaf in layers:
        is_output = names.is_output(leaf) and names.scope_of(leaf) not in model.attention
        if names.is_head(leaf) or is_output or "vocab" in leaf.axis_names[-1]:
            heads[leaf] = "name"
    if table and not any(is_as_large(leaf, table) for leaf in heads):
        heads |= dict.fromkeys(_mirror(table, sides), "mirrors the table")
    if not heads:
        heads = dict.fromkeys(_last(unread, sides, table, gaps), "no layer reads its outputs")
    adapters = (leaf for leaf in layers if leaf in model.partners and names.is_under_head(leaf))
    return heads | dict.fromkeys(adapters, "adapts a head")


def is_as_large(head: Leaf, table: Leaf) -> bool:
    return sorted(head.shape) == sorted(table.shape)


def _unread(sides: Sides) -> list[Leaf]:
    """The plain layers whose outputs have a size that no other layer reads."""
    read = collections.Counter(inputs for inputs, _ in sides.values())
    read.update(leaf.shape[-2] for leaf in sides if len(leaf.shape) > 2)  # Channels.
    return [
        leaf
        for leaf, (inputs, outputs) in sides.items()
        if len(leaf.shape) == 2 and not read[outputs] and not names.is_into_heads(leaf)
    ]


def _mirror(table: Leaf, sides: Sides) -> list[Leaf]:
    """The last outer layer that maps a table's features back to its rows, if there is one."""
    outer = {leaf: size for leaf, size in sides.items() if leaf.depth <= table.depth}
    found = [leaf for leaf, size in outer.items() if size == table.shape[::-1]]
    # A hidden layer may be as wide as the vocabulary, but then another layer reads from it.
    readers = sum(inputs == table.shape[0] for inputs, _ in outer.values())
    return sorted(found, key=_order)[-1:] if len(found) > readers else []


def _last(unread: Sequence[Leaf], sides: Sides, table: Leaf | None, gaps: list[Leaf]) -> list[Leaf]:
    """Of the layers that none reads, those that end a numbered sequence or follow a deeper body."""
    depths = {leaf.depth for leaf in sides}
    written = {outputs for _, outputs in sides.values()}
    ends = {names.sequence_of(leaf): leaf for leaf in sorted(sides, key=_order)}
    # A layer that a mask hides may be the one that reads it.
    last_hidden = max(map(_order, gaps), default=[-math.inf])
    found = []
    for leaf in unread:
        inputs, outputs = sides[leaf]
        sequence = None if table else names.sequence_of(leaf)
        is_end = sequence is not None and (outputs < inputs or ends[sequence] is leaf)
        follows_body = names.is_in_module(leaf) and leaf.depth == min(depths) < max(depths)
        if (inputs in written or gaps) and (
            follows_body or (is_end and _order(leaf) > last_hidden)
        ):
            found.append(leaf)
    return found


def _order(leaf: Leaf) -> list[float]:
    """The numbers in a path, by which later layers sort after earlier ones."""
    return [int(number) for number in re.findall(r"\d+", leaf.name)]
