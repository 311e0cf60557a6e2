"""Works out each parameter's rules and share of the state, from shapes alone."""

import collections
import math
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
    views: dict[str, str] = {}
    for entry in entries:
        for name in entry.names:
            rules[name] += [] if entry.rule in _UNINFORMATIVE else [_label(entry.rule)]
        for view in entry.views:
            views.setdefault(view.name, _show(view))
            matrices = sum(member.stack_shape[0] for member in entry.views)
            sizes[view.name] += _bytes(entry.stacked) * view.stack_shape[0] // matrices
    rows = [
        Row(name, shape, tuple(rules[name]), views.get(name, ""), sizes[name])
        for name, shape in shapes.items()
    ]
    return Description(tuple(rows), sum(map(math.prod, shapes.values())), _bytes(state))


def _shape(leaf: Any) -> tuple[int, ...]:
    return tuple(getattr(leaf, "shape", ()))


def _bytes(tree: Tree) -> int:
    return sum(leaf.size * jnp.result_type(leaf).itemsize for leaf in jax.tree.leaves(tree))


def _label(rule: str) -> str:
    return rule.removeprefix("scale_by_").replace("add_decayed_weights", "weight decay")


def _show(view: View) -> str:
    count, rows, columns = view.stack_shape
    unit = "matrices" if view.cuts == (1, 1) else "blocks"
    return f"{rows} x {columns}" if count == 1 else f"{count} {unit} of {rows} x {columns}"


def _bytes_by_owner(state: OptState, shapes: dict[str, tuple[int, ...]]) -> dict[str, int]:
    sizes: dict[Any, int] = collections.Counter()
    for path, leaf in jax.tree.leaves_with_path(state):
        sizes[ownership.owner(path, leaf.ndim, shapes)] += _bytes(leaf)
    return sizes
