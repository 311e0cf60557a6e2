"""Matches a mask, or a tree of labels, to the parameters.

Places are matched by their names and not by their containers, so a plain dict labels a FrozenDict,
and one mask serves NNX's `init`, which has `Param` nodes, and its `update`, which has bare arrays.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath, PyTreeDef

from mylib._core import paths
from mylib._core.types import MaskedNode, MaskOrFn, Tree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Grouping:
    """A tree cut into parts, each with a label. A part with nothing in it may have None."""

    structure: PyTreeDef
    labels: tuple[Hashable, ...]

    def select(self, tree: Tree, label: Hashable) -> Tree:
        """The tree with a `MaskedNode` for each part that has another label."""
        if tree is None:
            return None
        parts = paths.align(self.structure, tree, names=("updates", "params"))
        return self.structure.unflatten(
            part if own == label or own is None else MaskedNode()
            for part, own in zip(parts, self.labels, strict=True)
        )

    def merge(self, tree: Tree, selections: Mapping[Hashable, Tree]) -> Tree:
        """The tree with the parts of each label in `selections` taken from there."""
        parts = self.structure.flatten_up_to(tree)
        new = {label: self.structure.flatten_up_to(s) for label, s in selections.items()}
        return self.structure.unflatten(
            new.get(label, parts)[index] for index, label in enumerate(self.labels)
        )


def group(name: str, labels: MaskOrFn, tree: Tree, allowed: tuple[Hashable, ...]) -> Grouping:
    """Cuts `tree` by `labels`: a prefix of it, or a function from it to one.

    `name` is the argument that the user passed `labels` as.
    """
    tree_structure: Any = jax.tree.structure(tree)
    if tree_structure.num_leaves == 0:
        return Grouping(jax.tree.structure(0), (None,))
    leaves, structure = jax.tree.flatten(labels(tree) if _is_function(labels) else labels)
    values = tuple(_concrete(name, leaf) for leaf in leaves)
    return _group(name, structure, values, tree_structure, allowed)


def _is_function(labels: MaskOrFn) -> bool:
    # An Equinox module full of labels is callable too.
    if not callable(labels) or isinstance(labels, functools.partial):
        return callable(labels)
    label_types = int | str | np.generic | np.ndarray | jax.Array
    return not any(isinstance(leaf, label_types) for leaf in jax.tree.leaves(labels))


def _concrete(name: str, leaf: Any) -> Hashable:
    if isinstance(leaf, bool | str) or not hasattr(leaf, "shape"):
        return leaf
    if isinstance(leaf, jax.core.Tracer) or leaf.size != 1:
        raise ValueError(
            f"{name} must hold one Python value for a whole leaf, known before tracing, but it "
            f"holds {jax.typeof(leaf)}. Decide from the paths, shapes or dtypes of the parameters."
        )
    return leaf.item()


@functools.lru_cache(maxsize=256)
def _group(
    name: str,
    label_structure: PyTreeDef,
    values: tuple[Hashable, ...],
    tree_structure: PyTreeDef,
    allowed: tuple[Hashable, ...],
) -> Grouping:
    unused = dict(zip(paths.paths_of(label_structure), values, strict=True))

    def ends_here(path: KeyPath, node: Any) -> bool:
        return paths.plain(path) in unused or paths.is_hollow(node)

    parts, structure = jax.tree.flatten_with_path(
        tree_structure.unflatten([...] * tree_structure.num_leaves),
        is_leaf=ends_here,
        is_leaf_takes_path=True,
    )
    labels: list[Hashable] = []
    hollow, unlabelled = set(), []
    for key_path, node in parts:
        path = paths.plain(key_path)
        label = unused.pop(path if path in unused else (*path, "value"), None)
        if paths.is_hollow(node):
            hollow.add(path)
        elif label is None:
            unlabelled.append(path)
        elif label not in allowed:
            raise ValueError(
                f"{name} has {label!r} at {paths.show(path)}. Use one of {list(allowed)}."
            )
        labels.append(label)
    strays = [p for p in unused if not any(p[:depth] in hollow for depth in range(len(p)))]
    problems = [f"has an entry at {paths.show(p)}, where there is no parameter" for p in strays[:1]]
    problems += [f"has no entry for the parameter {paths.show(p)}" for p in unlabelled[:1]]
    if problems:
        raise ValueError(
            f"{name} {', and '.join(problems)}. Give it the structure of the parameters, or of "
            "their outer levels."
        )
    return Grouping(structure, tuple(labels))
