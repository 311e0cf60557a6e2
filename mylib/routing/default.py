"""The default routing: each parameter's role, from names, metadata and neighbouring shapes."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from mylib._core.types import Params
from mylib.routing import names
from mylib.routing.heads import heads_of, is_as_large
from mylib.routing.layouts import Layout, depthwise, layouts_of, sides_of
from mylib.routing.leaves import Leaf, gaps_in, leaves_of
from mylib.routing.neighbours import Neighbours
from mylib.routing.roles import Role

_SMALLEST_VOCABULARY = 1000


class Reading(NamedTuple):
    """What the default routing makes of a model.

    Attributes:
      roles: The role of each parameter by name. A matrix whose axes are open has none.
      layouts: The axes of any weight that shows them, in case `routing` calls it a matrix.
      embeddings: The tables, and parameters that are added like a table's rows.
      has_own_head: Whether a head has the size of the largest table, so that the two are not tied.
    """

    roles: dict[str, Role]
    layouts: dict[str, Layout]
    embeddings: set[str]
    has_own_head: bool


def read(params: Params, known_heads: Collection[str] = ()) -> Reading:
    """Reads a whole model, of which the user may have named some heads."""
    leaves, gaps = leaves_of(params), gaps_in(params)
    model = Neighbours(leaves)
    layouts = layouts_of([leaf for leaf in leaves if len(model.own_axes(leaf)) > 1], model)
    roles = {leaf: Role("other", None, "shape") for leaf in leaves}
    filters, tables, layers = depthwise(layouts), [], {}
    for leaf, layout in layouts.items():
        is_broadcast = len(leaf.shape) > 2 and leaf.shape[0] == 1 and leaf not in model.stacks
        if leaf in model.per_feature or names.is_dynamics(leaf):
            roles[leaf] = Role("other", None, "name" if leaf.words else "follows its weight")
        elif _is_embedding(leaf, model) and not names.is_head(leaf):
            roles[leaf] = Role("other", None, "name")
            # A bias shows a projection. A table of attention biases is not multiplied by weights.
            if leaf not in model.biases and "bias" not in leaf.module:
                tables.append(leaf)
        elif leaf in filters:
            roles[leaf] = Role("other", None, "depthwise, so it mixes no features")
        elif names.is_weight(leaf) or not (is_broadcast and leaf.words):
            layers[leaf] = layout

    if unnamed := _unnamed_table(leaves, layers):
        del layers[unnamed]
    largest = unnamed or max(tables, key=lambda leaf: math.prod(leaf.shape), default=None)
    heads = heads_of(layers, largest, model, gaps)
    heads |= {leaf: "routing" for leaf in layers if leaf.name in known_heads}
    for leaf, layout in layers.items():
        if leaf in heads:
            roles[leaf] = Role("head", None, heads[leaf])
        elif layout is None and sum(size > 1 for size in leaf.shape) > 1:
            roles[leaf] = Role("matrix", None, "nothing shows its axes")
        elif layout and 1 not in sides_of(leaf, layout):
            roles[leaf] = Role("matrix", *layout)

    has_own_head = largest is not None and (
        any(is_as_large(leaf, largest) for leaf in heads)
        or any(names.is_head(gap) and "classifier" not in gap.name for gap in gaps)
    )
    has_outer_layer = largest and any(leaf.depth < largest.depth - 1 for leaf in layers)
    for leaf in tables:
        if leaf is largest and not (heads or has_own_head or has_outer_layer or leaf.shape[2:]):
            roles[leaf] = Role("tied", None, "name, and the model has no head")
        elif has_own_head or len(leaf.shape) == 2:
            roles[leaf] = Role("table", None, "name")
    if unnamed:
        # It may still be a first layer, for which a table's step would be too long.
        roles[unnamed] = Role("table", None, "first in a list, and of a vocabulary's size")
    return Reading(
        {leaf.name: role for leaf, role in roles.items()},
        {leaf.name: layout for leaf, layout in layouts.items() if layout},
        {leaf.name for leaf in ([unnamed] if unnamed else tables)},
        has_own_head and not unnamed,
    )


def _is_embedding(leaf: Leaf, model: Neighbours) -> bool:
    is_patches = len(model.own_axes(leaf)) > 3 and names.is_weight(leaf)
    has_vocabulary = "vocab" in leaf.axis_names[0] and "kernel" not in leaf.words
    return (names.is_embedding(leaf) and not is_patches) or has_vocabulary


def _unnamed_table(leaves: Sequence[Leaf], layers: dict[Leaf, Layout | None]) -> Leaf | None:
    """The first leaf of a flat list, if it is tall and is not a dense layer with its bias."""
    if len(layers) < 3 or not all(names.is_anonymous(x) and len(x.path) == 1 for x in leaves):
        return None
    first, second, third = leaves[:3]
    if len(first.shape) != 2 or (len(second.shape) == 1 and len(third.shape) > 1):
        return None
    rows, features = first.shape
    is_mirrored = rows > features and list(layers)[-1].shape == (features, rows)
    return first if is_mirrored or rows >= max(_SMALLEST_VOCABULARY, 4 * features) else None
