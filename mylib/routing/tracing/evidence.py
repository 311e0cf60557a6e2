"""What a walk through a jaxpr saw of each parameter, and the roles that follow from it."""

import collections
import math
from collections.abc import Iterable, Mapping

from mylib.routing.axes import MatrixAxes
from mylib.routing.roles import Role
from mylib.routing.tracing.values import Shape, Use


class Evidence:
    """Parameters are known by their index among the leaves.

    Attributes:
      shapes: Each parameter's shape.
      used: Those that any operation took.
      products: The first product or convolution of each. Later ones may be derivatives of it.
      lookups: The first look-up of each.
      hidden: Those whose output went on to a weight matrix.
      stacked: Output axes that turned out to count separate layers, as an ensemble's do.
      adapters: The first factor of each low-rank adapter, by its second.
      remarks: Why a weight that looks like a layer's is no matrix.
      lost: The operation that a parameter could not be followed through.
    """

    def __init__(self, shapes: Mapping[int, Shape]) -> None:
        self.shapes = shapes
        self.used: set[int] = set()
        self.products: dict[int, Use] = {}
        self.lookups: dict[int, Use] = {}
        self.hidden: set[int] = set()
        self.stacked: dict[int, set[int]] = collections.defaultdict(set)
        self.adapters: dict[int, int] = {}
        self.remarks: dict[int, str] = {}
        self.lost: dict[int, str] = {}

    def size(self, leaf: int, axes: Iterable[int]) -> int:
        return math.prod(self.shapes[leaf][axis] for axis in axes)

    def roles(self) -> dict[int, Role]:
        roles = {leaf: self._role(leaf) for leaf in self.shapes}
        for second, first in self.adapters.items():
            if first in self.lookups:
                roles[first] = roles[second] = Role("other", None, "tracing: a table's adapter")
            elif roles[second].name != "matrix":
                roles[first] = roles[second]
        return roles

    def _role(self, leaf: int) -> Role:
        product, lookup = self.products.get(leaf), self.lookups.get(leaf)
        if product and lookup:
            return Role("tied", None, "tracing")
        if product:
            return self._layer(product)
        if leaf in self.lost and len(self.shapes[leaf]) > 1:
            return Role("auto", None, f"tracing could not follow it into {self.lost[leaf]}")
        if lookup and lookup.outputs:
            return Role("table", MatrixAxes(lookup.inputs, lookup.outputs), "tracing")
        remark = self.remarks.get(leaf) if leaf in self.used else "the loss does not use it"
        return Role("other", None, f"tracing: {remark}" if remark else "tracing")

    def _layer(self, use: Use) -> Role:
        if use.leaf not in self.hidden:
            return Role("head", None, "tracing")
        outputs = [axis for axis in use.outputs if axis not in self.stacked[use.leaf]]
        outputs = outputs or list(use.outputs)
        if set(use.inputs) & set(outputs):
            return Role("other", None, "tracing: one axis holds both inputs and outputs")
        if 1 in (self.size(use.leaf, use.inputs), self.size(use.leaf, outputs)):
            return Role("other", None, "tracing: it has one input or one output")
        return Role("matrix", MatrixAxes(use.inputs, outputs), "tracing")
