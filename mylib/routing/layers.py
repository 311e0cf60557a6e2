"""Recognising layers from the names and shapes that Flax, Haiku and Equinox give them."""

import dataclasses
import math
import re
from collections.abc import Sequence

from mylib.routing.axes import MatrixAxes

_WEIGHTS = {"kernel", "w", "weight"}
_BIASES = {"b", "bias", "biases", "offset"}
_SCALES = {"scale", "gain", "gamma", "beta", "g"}
_NORMS = {"norm", "layernorm", "rmsnorm", "ln", "bn"}
_EMBEDDINGS = {"embed", "embedding", "embeddings", "embedder", "emb", "wte", "wpe", "token", "cls"}
_HEADS = {"head", "logits", "classifier", "unembed", "unembedding", "readout"}
_INTO_HEADS = {"query", "key", "value", "q", "k", "v", "qkv", "kv", "wq", "wk", "wv"}
_OUT_OF_HEADS = {"out", "output", "o", "wo", "post"}
_STACKS = {"scan", "scanned", "stack", "stacked", "vmap", "experts"}


@dataclasses.dataclass(frozen=True)
class Leaf:
    """What there is to go by. `owner` is the class of the node that holds the leaf."""

    path: tuple[str, ...]
    shape: tuple[int, ...]
    owner: type | None

    @property
    def words(self) -> set[str]:
        return set(_words(*self.path[-1:]))

    @property
    def module(self) -> list[str]:
        """The words of the enclosing module's name."""
        return _words(*self.path[-2:-1])

    @property
    def kind(self) -> set[str]:
        """The words of the module's class, where the tree shows it, as Equinox's does."""
        return set(_words(self.owner.__name__)) if self.is_equinox else set()  # type: ignore[union-attr]

    @property
    def is_equinox(self) -> bool:
        classes = self.owner.__mro__ if self.owner else ()
        return any(c.__module__.startswith("equinox.nn") for c in classes)

    @property
    def depth(self) -> int:
        return sum(name not in ("params", "~") for name in self.path)


def _words(*names: str) -> list[str]:
    return [
        word.lower() for name in names for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    ]


class Model:
    """All the leaves, since a weight's neighbours tell what its own name and shape may not."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._biases = {x.path[:-1]: x.shape for x in leaves if x.words <= _BIASES and x.words}
        self._attention = {x.path[:-2] for x in leaves if _INTO_HEADS & set(x.module)}
        self._scanned = {
            x.path[:-2]
            for x in leaves
            if x.path[-1:] == ("scale",) and len(x.shape) == 2 and _NORMS & set(x.module)
        }
        weights = [x for x in leaves if len(x.shape) >= 2 and not _is_per_feature(x)]
        tables = [x for x in weights if _is_embedding(x)]
        heads = [x for x in weights if self._is_named_head(x)] or _mirrors(tables, weights)
        self._hidden = set(weights) - {*tables, *heads}
        # A bias shows a projection that is only named like an embedding.
        lookups = [x for x in tables if x not in heads and not self._splits_that_fit_the_bias(x)]
        self._tables = set(lookups) if _has_own_head(lookups, heads) else set()

    def is_input_table(self, leaf: Leaf) -> bool:
        """Whether a leaf is an embedding that cannot also be serving as the output layer."""
        return leaf in self._tables

    def is_hidden_matrix(self, leaf: Leaf) -> bool:
        """Whether a leaf maps features to features, as an embedding or an output head does not."""
        if leaf not in self._hidden:
            return False
        axes = self.axes(leaf)
        return all(
            math.prod(leaf.shape[i] for i in side) > 1 for side in (axes.inputs, axes.outputs)
        )

    def axes(self, leaf: Leaf) -> MatrixAxes:
        """The layout of a weight of two or more dimensions."""
        rank = len(leaf.shape)
        if leaf.is_equinox:
            spatial = self._equinox_spatial_rank(leaf)
            return MatrixAxes(tuple(range(rank - 1 - spatial, rank)), rank - 2 - spatial)
        named = self._by_name(leaf)
        stacked, outputs = min(
            self._splits_that_fit_the_bias(leaf), key=lambda split: split != named, default=named
        )
        return MatrixAxes(tuple(range(stacked, rank - outputs)), tuple(range(rank - outputs, rank)))

    def _is_named_head(self, leaf: Leaf) -> bool:
        name = leaf.module if leaf.words <= _WEIGHTS else _words(leaf.path[-1])
        name = [word for word in name if word not in {"dense", "linear", "layer", *_WEIGHTS}]
        if name and name[-1] in _HEADS:
            return True
        is_outermost = leaf.depth <= 2 and leaf.path[:-2] not in self._attention
        return is_outermost and name in (["out"], ["output"], ["final"])

    def _splits_that_fit_the_bias(self, leaf: Leaf) -> list[tuple[int, int]]:
        """A bias has its weight's stacked axes and outputs. Returns how many of each there are."""
        bias, shape = self._biases.get(leaf.path[:-1]), leaf.shape
        if not bias or len(bias) >= len(shape) or not leaf.words <= _WEIGHTS:
            return []
        splits = [(len(bias) - outputs, outputs) for outputs in range(1, len(bias) + 1)]
        return [(s, o) for s, o in splits if shape[:s] + shape[-o:] == bias]

    def _by_name(self, leaf: Leaf) -> tuple[int, int]:
        """The numbers of stacked axes and of output axes."""
        shape, rank, module = leaf.shape, len(leaf.shape), {*leaf.module, *leaf.words}
        in_stack = bool(_STACKS & set(_words(*leaf.path))) or any(
            leaf.path[:depth] in self._scanned for depth in range(1, len(leaf.path) - 1)
        )
        stacked = int(in_stack and rank > 2)
        is_window = rank - stacked >= 4 and shape[stacked] == shape[stacked + 1] <= 11
        if "conv" in module or (is_window and not module & (_INTO_HEADS | _OUT_OF_HEADS)):
            return stacked, 1
        if rank - stacked >= 3:
            first, second, last = shape[-3:]
            if module & _INTO_HEADS and first > second:  # (features, heads, size)
                return rank - 3, 2
            if module & _OUT_OF_HEADS and leaf.path[:-2] in self._attention and second != last:
                return rank - 3, 1  # (heads, size, features)
        return rank - 2, 1

    def _equinox_spatial_rank(self, leaf: Leaf) -> int:
        """A weight is (outputs, inputs), then a convolution's window, after any stacked axes."""
        if "conv" not in leaf.kind:
            return 0
        named = re.search(r"(\d)d$", leaf.owner.__name__)  # type: ignore[union-attr]
        return int(named[1]) if named else len(leaf.shape) - 2


def _is_per_feature(leaf: Leaf) -> bool:
    is_plain = leaf.words <= _WEIGHTS and leaf.path[-1:] != ("kernel",)
    is_norm = bool(_NORMS & {*leaf.module[-1:], *leaf.kind}) and "linear" not in leaf.kind
    is_adapter = "lora" in leaf.words
    return bool(leaf.words & (_BIASES | _SCALES) and not is_adapter) or (is_plain and is_norm)


def _is_embedding(leaf: Leaf) -> bool:
    if leaf.is_equinox:
        return "embedding" in leaf.kind
    is_table = leaf.words <= _WEIGHTS and leaf.path[-1:] != ("kernel",)
    return bool(_EMBEDDINGS & {*leaf.words, *(leaf.module if is_table else ())})


def _has_own_head(tables: list[Leaf], heads: list[Leaf]) -> bool:
    """Whether a head has the size of the largest table. If none has, the two may be tied."""
    longest = max((x.shape for x in tables), key=math.prod, default=None)
    return longest is not None and any(sorted(x.shape) == sorted(longest) for x in heads)


def _mirrors(tables: list[Leaf], weights: list[Leaf]) -> list[Leaf]:
    """The last outer layer that maps an embedding's features back to its rows, if there is one."""
    found = [
        x
        for table in tables
        for x in weights
        if x not in tables
        and x.depth <= table.depth
        and x.shape == (table.shape if x.is_equinox else table.shape[::-1])
        and table.shape[0] != table.shape[1]
    ]
    return sorted(found, key=lambda x: [int(n) for n in re.findall(r"\d+", "/".join(x.path))])[-1:]
