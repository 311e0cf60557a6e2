"""Proves which axes of a weight are inputs and which outputs, or finds that nothing does."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mylib.routing import names
from mylib.routing.axes import MatrixAxes
from mylib.routing.leaves import Leaf, words_of
from mylib.routing.neighbours import Neighbours

_LONGEST_WINDOW = 11
_MOST_COLOURS = 4


class Layout(NamedTuple):
    """A weight's axes, and what showed them."""

    axes: MatrixAxes
    reason: str


def layouts_of(weights: Sequence[Leaf], model: Neighbours) -> dict[Leaf, Layout | None]:
    """The layout of each weight, or None where it is open."""
    proofs = _declared, _adapter, _attention, _bias, _convolution, _stacked, _gated
    found = {}
    for leaf in weights:
        own = model.own_axes(leaf)
        found[leaf] = next(filter(None, (proof(leaf, own, model) for proof in proofs)), None)

    # A layer that shows nothing, as a square one cannot, is laid out like the nearest that do.
    votes: dict[tuple, int] = collections.defaultdict(int)
    for leaf, layout in found.items():
        if layout and _is_telling(leaf, layout.axes):
            for key in _circles(leaf):
                votes[key] += 1 if _is_reversed(layout.axes) else -1
    for leaf, layout in found.items():
        own = model.own_axes(leaf)
        is_reversed = next((votes[key] for key in _circles(leaf) if key in votes), None)
        if layout is None and len(own) == 2:
            layout = Layout(MatrixAxes(*own), "scanned neighbours" if own != [0, 1] else "shape")
        elif layout is None or (layout.reason == "declared" or _is_telling(leaf, layout.axes)):
            continue
        if _is_transposed(leaf) and is_reversed is None:
            is_reversed = int(leaf.path[-1] != "kernel" or leaf.module[-2:] == ["d", "transpose"])
        found[leaf] = _reversed(layout) if (is_reversed or 0) > 0 else layout
    return found


def _is_telling(leaf: Leaf, axes: MatrixAxes) -> bool:
    """Whether a layout could not have its two sides of features the other way round."""
    is_simple = len(axes.outputs) == 1 and (len(axes.inputs) == 1 or _is_transposed(leaf))
    return not is_simple or leaf.shape[axes.inputs[-1]] != leaf.shape[axes.outputs[0]]


def _circles(leaf: Leaf) -> list[tuple]:
    """Ever wider groups of the layers that may have come from the same code."""
    is_convolution = names.is_convolution(leaf)
    kind = leaf.path[-1], is_convolution, _is_transposed(leaf), len(leaf.shape)
    return [(kind, leaf.path[:depth]) for depth in reversed(range(len(leaf.path)))]


def _is_reversed(axes: MatrixAxes) -> bool:
    return axes.inputs[-1] > axes.outputs[-1]


def _reversed(layout: Layout) -> Layout:
    (*window, channels), (out,) = layout.axes.inputs, layout.axes.outputs
    if channels < out:
        return Layout(MatrixAxes([*window, out], channels), "neighbouring layers")
    return layout


def _is_transposed(leaf: Leaf) -> bool:
    return names.is_convolution(leaf) and bool({"transpose", "deconv"}.intersection(leaf.module))


def _around(width: int, own: Sequence[int], is_input: bool, reason: str) -> Layout:
    """The layout that has the axis `width` on one side, and all of the others on the other."""
    others = [axis for axis in own if axis != width]
    return Layout(MatrixAxes(width, others) if is_input else MatrixAxes(others, width), reason)


def _declared(leaf: Leaf, own: list[int], model: Neighbours) -> Layout | None:
    """From the layer's class, or from logical axis names."""
    if leaf.declared_axes:
        return Layout(leaf.declared_axes, "declared")
    widths = [axis for axis in own if "embed" in leaf.axis_names[axis]]
    no_heads = [axis for axis in own if not leaf.axis_names[axis] & names.HEAD_AXES]
    if len(no_heads) == 1 and len(own) > 2:
        widths = no_heads
    elif len(own) < 3 or len(widths) != 1 or not all(leaf.axis_names[axis] for axis in own):
        return None
    is_input = names.is_into_heads(leaf) or not (
        widths[0] == own[-1] or names.is_out_of_heads(leaf)
    )
    return _around(widths[0], own, is_input, "axis names")


def _adapter(leaf: Leaf, own: list[int], model: Neighbours) -> Layout | None:
    """The rank is the first factor's last axis, and the second's first."""
    if leaf not in model.partners:
        return None
    is_first = names.layer_words(leaf)[-1] == "a"
    pair = (leaf, model.partners[leaf])[:: 1 if is_first else -1]
    first, second = ([x.shape[axis] for axis in model.own_axes(x)] for x in pair)
    if min(len(first), len(second)) == 2 and first[-1] == second[0]:
        return _around(own[-1] if is_first else own[0], own, not is_first, "adapter's rank")
    if len(first) > 2 and first[:-2] == second[:-2] and first[-1] == second[-2]:
        return Layout(MatrixAxes(*own[-2:]), "adapter's rank")
    return None


def _attention(leaf: Leaf, own: list[int], model: Neighbours) -> Layout | None:
    """One axis has the model's width. The others are heads and their size, in any order."""
    scope, is_input = names.scope_of(leaf), names.is_into_heads(leaf)
    is_attention = scope in model.attention and (is_input or names.is_out_of_heads(leaf))
    if not is_attention or len(own) < 3 or names.is_convolution(leaf) or _has_window(leaf, own):
        return None
    fused = {"kv": 2, "wkv": 2, "qkv": 3, "wqkv": 3}
    if len(own) > 3 and leaf.shape[own[0]] in map(fused.get, names.layer_words(leaf)):
        own = own[1:]
    is_doubtful = leaf not in model.stacks and own[0] == 0 and _may_be_scanned(scope, model)
    if is_doubtful and len(own) > 3:
        own, is_doubtful = own[1:], False
    known = [axis for axis in own if leaf.shape[axis] in model.widths] or own
    widest = max(leaf.shape[axis] for axis in known)
    options = [axis for axis in known if leaf.shape[axis] == widest]
    usual = own[0] if is_input else own[-1]
    width = usual if usual in options else options[0]
    # Heads before the width look just like scanned layers. A bias knows better than a guess.
    if (is_doubtful and (width != 0 or not is_input)) or (width != usual and options[1:]):
        return None
    layout = _around(width, own, is_input, "attention's shapes")
    rows = math.prod(leaf.shape[axis] for axis in layout.axes.inputs)
    bias = model.biases.get(leaf)
    return None if bias and math.prod(bias.shape) * rows != math.prod(leaf.shape) else layout


def _may_be_scanned(scope: tuple[str, ...], model: Neighbours) -> bool:
    """Whether all of a block's leaves start with one size. Attention is scanned with its block."""
    is_in_block = scope[:-1] and names.ATTENTION.intersection(words_of(scope[-1]))
    members = model.scopes[scope[:-1] if is_in_block else scope]
    if not scope:  # A flat dict may hold the embedding too.
        members = [leaf for leaf in members if len(leaf.shape) > 2]
    return len({leaf.shape[:1] for leaf in members}) == 1 and all(x.shape[1:] for x in members)


def _bias(leaf: Leaf, own: list[int], model: Neighbours) -> Layout | None:
    """A bias has its weight's stacked axes and outputs, and none of its inputs."""
    if (bias := model.biases.get(leaf)) is None:
        return None
    shape = [leaf.shape[axis] for axis in own]
    sizes = [bias.shape[axis] for axis in model.own_axes(bias)]
    for sizes in (sizes, [size for size in sizes if size > 1] or [1]):  # noqa: B020
        count = len(sizes)
        options = [
            MatrixAxes(own[stacked : stacked - count], own[stacked - count :])
            for stacked in range(count if count < len(own) else 0)
            if shape[:stacked] + shape[stacked - count :] == sizes
        ]
        if options[1:] and (names.is_plain_dense(leaf) or names.is_convolution(leaf)):
            options = options[-1:]
        if options:
            return None if options[1:] else Layout(options[0], "bias")
    if len(own) == 3 and sizes == [shape[2], shape[1]]:
        return Layout(MatrixAxes(own[0], own[2]), "bias")
    if len(own) > count and sizes == shape[:count] and (count == 1 or leaf in model.stacks):
        return Layout(MatrixAxes(own[count:], own[:count]), "bias")
    return _around(own[-2], own, False, "bias") if sizes == shape[-2:-1] else None


def _has_window(leaf: Leaf, own: list[int]) -> bool:
    """Whether the first axes are equal, and either odd and short, or patches of an image."""
    *window, channels, _ = (leaf.shape[axis] for axis in own)
    if len(window) < 2 or len(set(window)) > 1:
        return False
    return (window[0] % 2 == 1 and window[0] <= _LONGEST_WINDOW) or channels <= _MOST_COLOURS - 1


def _convolution(leaf: Leaf, own: list[int], model: Neighbours) -> Layout | None:
    """A window comes before the channels, or after them in PyTorch's layout."""
    if len(own) < 3 or not (names.is_convolution(leaf) or _has_window(leaf, own)):
        return None
    shape = [leaf.shape[axis] for axis in own]
    if max(shape[2:]) <= min(_LONGEST_WINDOW, shape[0] - 1) and leaf.path[-1] != "kernel":
        return None if _is_transposed(leaf) else _around(own[0], own, False, "window")
    if len(own) > 4 and len(set(shape[:-2])) > 1 and shape[0] > 1:
        return None  # The first axis may be a scan's.
    if _is_transposed(leaf) and shape[-1] != shape[-2]:
        if leaf.path[-1] == "w" or leaf.module[-2:] == ["d", "transpose"]:  # Haiku's and Keras's.
            return _around(own[-2], own, False, "window")
        return None  # Flax stores it either way, as `transpose_kernel` says.
    return _around(own[-1], own, False, "window")


def _stacked(leaf: Leaf, own: list[int], model: Neighbours) -> Layout | None:
    """Leading axes that count layers or experts, before a plain matrix."""
    if len(own) < 3:
        return None
    *leading, rows, _ = (leaf.shape[axis] for axis in own)
    layout = MatrixAxes(*own[-2:])
    if set(leading) == {1}:
        return Layout(layout, "shape")
    if names.is_plain_dense(leaf) and rows > min(leading[0], _LONGEST_WINDOW):
        return Layout(layout, "a dense layer's name")
    routers = (
        x.shape[model.own_axes(x)[-1]]
        for x in model.scopes[names.scope_of(leaf)]
        if names.layer_words(x) in (["gate"], ["router"]) and len(model.own_axes(x)) == 2
    )
    is_named = bool(names.EXPERTS.intersection(words_of(*leaf.path)))
    return (
        Layout(layout, "experts") if len(own) == 3 and (is_named or leading[0] in routers) else None
    )


def _gated(leaf: Leaf, own: list[int], model: Neighbours) -> Layout | None:
    """An MLP's first layer reads the model's width and widens it, and its last does the reverse."""
    words = set(names.layer_words(leaf))
    if len(own) == 3 and leaf.shape[own[0]] == 2 and words & {"gating", "gate"}:
        own = own[1:]
    if len(own) != 2:
        return None
    narrow, wide = sorted(own, key=lambda axis: leaf.shape[axis])
    is_mlp = leaf.shape[narrow] in model.widths and leaf.shape[wide] not in model.widths
    if is_mlp and leaf.path[-1] not in ("kernel", "w") and words & {"up", "gate", "gating", "down"}:
        return _around(narrow, own, "down" not in words, "the model's width")
    return Layout(MatrixAxes(*own), "shape") if own != model.own_axes(leaf) else None


def sides_of(leaf: Leaf, layout: Layout) -> tuple[int, int]:
    """The numbers of inputs and of outputs."""
    inputs, outputs = (math.prod(leaf.shape[axis] for axis in side) for side in layout.axes.sides)
    return inputs, outputs


def depthwise(layouts: Mapping[Leaf, Layout | None]) -> set[Leaf]:
    """The convolutions that filter each channel on its own."""
    found, single, narrow, windowed = set(), {}, 0, set()
    for leaf, layout in layouts.items():
        if layout is None:
            continue
        (inputs, outputs), (rows, columns) = layout.axes.sides, sides_of(leaf, layout)
        channels = leaf.shape[inputs[0] if outputs[0] < inputs[0] else inputs[-1]]
        if len(inputs) > 1:
            narrow += channels <= _MOST_COLOURS
            windowed |= {channels} if rows > channels else set()
        if len(inputs) > 1 and channels == 1:
            single[leaf] = columns
        # A short filter for each feature may be stored without its axis of 1.
        is_bare = len(inputs) == 1 and rows <= min(_LONGEST_WINDOW, columns / 4)
        if names.is_depthwise(leaf) or (is_bare and names.is_convolution(leaf)):
            found.add(leaf)
    # The first layer on a grey image has that shape too, but is alone in having few channels.
    return found | {leaf for leaf, count in single.items() if narrow > 1 or count not in windowed}
