"""Works out each parameter's rules and share of the state, from shapes alone."""

import collections
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from mylib._core import checks, dtypes, paths
from mylib._core.types import GradientTransformation, OptState, Params, Tree
from mylib._engine import census, ownership, placement
from mylib._engine.views import View
from mylib._inspection.table import Description, Row

# Every parameter of nearly every optimizer gets these, so they would only widen the table.
_UNINFORMATIVE = {"identity", "scale"}


def describe(tx: GradientTransformation, params: Params) -> Description:
    """A table of each parameter's shape, rules, matrix view and bytes of state.

    It allocates nothing, and `params` may come from `jax.eval_shape`. For another library's
    transformation it has the bytes but not the rules.

    >>> mylib.describe(mylib.muon(1e-3), {"kernel": jnp.ones((3, 3, 4, 8)), "bias": jnp.ones(8)})
    Parameter  Shape         Rule                          Matrix view  State bytes
    bias       (8,)          adam, weight decay                                  64
    kernel     (3, 3, 4, 8)  momentum, muon, weight decay  36 x 8             1,152
    (shared)                                                                      4
    Total      296           4.12 bytes a parameter                           1,220
    """
    checks.transformation("tx", tx)
    index, leaves, _ = paths.flatten_by_name(params)
    shapes = {name: _shape(leaves[i]) for name, i in index.items() if dtypes.is_array(leaves[i])}
    with census.taken() as entries:
        state = placement.abstract_state(tx, params)
    sizes = _bytes_by_owner(state, shapes)
    rules: dict[str, list[str]] = collections.defaultdict(list)
    views: dict[str, dict[str, View]] = collections.defaultdict(dict)
    for entry in entries:
        for name in entry.names:
            rules[name] += [] if entry.rule in _UNINFORMATIVE else [_label(entry.rule)]
        for view in entry.views:
            name = view.name if view.name in shapes else view.name.rpartition("[")[0]
            views[name].setdefault(view.name, view)
            matrices = sum(member.stack_shape[0] for member in entry.views)
            sizes[name] += _bytes(entry.stacked) * view.stack_shape[0] // matrices
    rows = [
        Row(name, shape, tuple(rules[name]), _show(views[name].values()), sizes[name])
        for name, shape in shapes.items()
    ]
    return Description(tuple(rows), sum(map(math.prod, shapes.values())), _bytes(state))


def _shape(leaf: Any) -> tuple[int, ...]:
    return tuple(getattr(leaf, "shape", ()))


def _bytes(tree: Tree) -> int:
    return sum(leaf.size * jnp.result_type(leaf).itemsize for leaf in jax.tree.leaves(tree))


def _label(rule: str) -> str:
    return rule.removeprefix("scale_by_").replace("add_decayed_weights", "weight decay")


def _show(pieces: Iterable[View]) -> str:
    counts: dict[tuple[str, str], int] = collections.Counter()
    for view in pieces:
        count, rows, columns = view.stack_shape
        counts["matrices" if view.cuts == (1, 1) else "blocks", f"{rows} x {columns}"] += count
    return ", ".join(
        size if n == 1 else f"{n} {unit} of {size}" for (unit, size), n in counts.items()
    )


def _bytes_by_owner(state: OptState, shapes: dict[str, tuple[int, ...]]) -> dict[str, int]:
    sizes: dict[Any, int] = collections.Counter()
    for path, leaf in jax.tree.leaves_with_path(state):
        sizes[ownership.owner(path, leaf.ndim, shapes)] += _bytes(leaf)
    return sizes
