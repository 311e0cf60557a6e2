"""Decides which parameters are matrices, and along which axes."""

import functools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from mylib._core import dtypes, paths
from mylib._core.types import MaskOrFn, Params
from mylib._engine import labels
from mylib._engine.views import View
from mylib.routing.axes import MatrixAxes, view_of
from mylib.routing.layers import Leaf, Model


class Roles(NamedTuple):
    """The matrices, and the names of the embeddings that are used for input only."""

    views: tuple[View, ...]
    tables: frozenset[str]


def views_of(params: Params, routing: MaskOrFn | None) -> tuple[View, ...]:
    """A view of each parameter that gets a matrix rule."""
    return roles_of(params, routing).views


def roles_of(params: Params, routing: MaskOrFn | None) -> Roles:
    """What the parameters are, as far as `routing` leaves that to their names and shapes."""
    leaves, structure = jax.tree.flatten(params)
    types = tuple(
        (jnp.shape(x), dtypes.wide(jnp.result_type(x))) if dtypes.is_inexact(x) else None
        for x in leaves
    )
    choices: tuple[Hashable, ...] = ("auto",) * len(leaves)
    if routing is not None:
        grouping = labels.group("routing", routing, params, _Choices((True, False, "auto")))
        parts = zip(grouping.structure.flatten_up_to(params), grouping.labels, strict=True)
        choices = tuple(label for part, label in parts for _ in jax.tree.leaves(part))
    return _roles(structure, types, choices)


class _Choices(tuple):
    def __contains__(self, label: object) -> bool:
        return isinstance(label, MatrixAxes) or super().__contains__(label)


@functools.lru_cache(maxsize=64)
def _roles(
    structure: PyTreeDef,
    types: tuple[tuple[tuple[int, ...], np.dtype] | None, ...],
    choices: tuple[Hashable, ...],
) -> Roles:
    found = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    floats = [
        # Haiku joins the names of nested modules into one key.
        (Leaf(tuple(paths.name_of(path).split("/")), kind[0], owner), kind[1], choice)
        for (path, _), owner, kind, choice in zip(
            found, _owners(structure), types, choices, strict=True
        )
        if kind is not None
    ]
    model = Model([leaf for leaf, _, _ in floats])
    views, tables = [], set()
    for leaf, dtype, choice in floats:
        if isinstance(choice, MatrixAxes):
            views.append(_view(leaf, dtype, choice))
        elif model.is_hidden_matrix(leaf) if choice == "auto" else choice and len(leaf.shape) > 1:
            views.append(_view(leaf, dtype, model.axes(leaf)))
        elif choice == "auto" and model.is_input_table(leaf):
            tables.add("/".join(leaf.path))
    return Roles(tuple(view for view in views if 0 not in view.shape), frozenset(tables))


def _owners(structure: PyTreeDef, owner: type | None = None) -> Iterator[type | None]:
    node = structure.node_data()
    if node is None:
        yield owner
    else:
        for child in structure.children():
            yield from _owners(child, node[0])


def _view(leaf: Leaf, dtype: np.dtype, axes: MatrixAxes) -> View:
    return view_of("/".join(leaf.path), leaf.shape, dtype, axes)
