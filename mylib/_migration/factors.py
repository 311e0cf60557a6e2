"""Taking a matrix optimizer's stacked factors apart by parameter, and putting them together."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mylib._core import dtypes
from mylib._engine import stacks
from mylib._engine.views import View
from mylib._migration.reading import Arrays, Saved, arrays_in, leaves_in

# Shampoo's and Kron's default in format 1.
_BLOCK_SIZE = 1024
# The axis of the squared gradient whose sum is the diagonal of each covariance.
_SUMMED_OVER = {"left/covariance": 2, "right/covariance": 1, "covariances/0": 2, "covariances/1": 1}


class Matrix(NamedTuple):
    """A parameter's view, and for each of its pieces the factors, by their names in a stack's."""

    view: View
    pieces: list[Arrays]

    def take_over(self, other: "Matrix") -> bool:
        """Copies another's factors if they are for the same matrices, and says whether it did."""

        def outline(matrix: Matrix) -> tuple:
            shapes = [{name: x.shape for name, x in piece.items()} for piece in matrix.pieces]
            return matrix.view.shape, stacks.axes_of(matrix.view), shapes

        if outline(self) != outline(other):
            return False
        for piece, others in zip(self.pieces, other.pieces, strict=True):
            for name, x in piece.items():
                x[...] = others[name]
        return True

    @property
    def has_units(self) -> bool:
        """Whether its moments are measured in a unit, and perhaps bases, as SOAP's are."""
        return "unit" in self.pieces[0]


def by_parameter(views: Iterable[View], factors: Arrays) -> dict[str, Matrix]:
    """Each matrix's slices of `factors`, which share their memory. Empty if they do not add up."""
    views, found = list(views), {}
    for key, members in stacks.members_of(views).items():
        own = {n[len(key) + 1 :]: x for n, x in factors.items() if n.partition("/")[0] == key}
        if {len(x) for x in own.values()} != {stacks.length(members)}:
            return {}
        ends = np.cumsum([view.stack_shape[0] for view in members])
        for view, end in zip(members, ends, strict=True):
            found[view.name] = {name: x[end - view.stack_shape[0] : end] for name, x in own.items()}
    return {v.name: Matrix(v, [found[piece.name] for piece in v.pieces]) for v in views}


def saved_matrices(record: Saved, hints: Iterable[Mapping[str, View]]) -> dict[str, Matrix]:
    """The matrices of a saved record, by their new names.

    Format 1 does not say how it saw them. The first of `hints` that explains its stacks is taken.
    """
    node = record.node["factors"] or {}
    factors = {name.removesuffix("/value"): x for name, x in arrays_in(node).items()}
    entries = [name.rpartition("/") for name, _ in leaves_in(node.get(stacks.LAYOUT, {}))]
    recorded = stacks.views_in({name: {entry: None} for name, _, entry in entries})
    guesses = [recorded] if recorded else _guesses(record, hints)
    found = next(filter(None, (by_parameter(views, factors) for views in guesses)), {})
    return record.names.translated(found)


def _guesses(record: Saved, hints: Iterable[Mapping[str, View]]) -> Iterator[list[View]]:
    # Kron and NorMuon follow their momentum in a chain.
    holder = record if "mu" in record.fields else record.sibling
    moments = holder.as_saved("mu") if holder else {}
    for known in hints:
        views = [_guess(n, record.names.new(n), moments[n], known) for n in sorted(moments)]
        for size in dict.fromkeys(
            [*(view.block_size for view in known.values()), None, _BLOCK_SIZE]
        ):
            yield [dataclasses.replace(view, block_size=size) for view in views]


def _guess(old: str, new: str, moment: np.ndarray, known: Mapping[str, View]) -> View:
    """A layer that has been removed is seen as the one of its shape whose name ends most alike."""

    def likeness(view: View) -> list[bool]:
        return [a == b for a, b in zip(view.name[::-1], new[::-1], strict=False)]

    fitting = [view for view in known.values() if view.shape == moment.shape]
    usual = View("", moment.shape, moment.dtype, (moment.ndim - 2,), (moment.ndim - 1,))
    view = known[new] if known.get(new) in fitting else max(fitting, key=likeness, default=usual)
    return dataclasses.replace(view, name=old, dtype=dtypes.wide(moment.dtype), parts=())


def to_adams(matrix: Matrix, mu: np.ndarray, nu: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """SOAP's or Shampoo's moments, in the parameter's own coordinates and the gradient's unit."""
    means, squares = [], []
    for own, mean, square in zip(matrix.pieces, *_stacked(matrix, mu, nu), strict=True):
        if (left := own.get("left/basis")) is not None:
            mean, square = left @ mean, abs(left) ** 2 @ square
        if (right := own.get("right/basis")) is not None:
            mean, square = (
                mean @ right.conj().swapaxes(1, 2),
                square @ abs(right.swapaxes(1, 2)) ** 2,
            )
        means.append(mean * own["unit"].astype(float))
        squares.append(square * own["unit"].astype(float) ** 2)
    return _unstacked(matrix.view, means), _unstacked(matrix.view, squares)


def from_adams(matrix: Matrix, mu: np.ndarray, nu: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inverse, for a fresh matrix. Sets its unit, and the diagonals of its covariances."""
    means, squares = [], []
    for own, mean, square in zip(matrix.pieces, *_stacked(matrix, mu, nu), strict=True):
        own["unit"][...] = np.maximum(abs(mean), np.sqrt(square)).max((1, 2), keepdims=True)
        unit = np.where(own["unit"] == 0, 1, own["unit"]).astype(float)
        means.append(mean / unit)
        squares.append(square / unit**2)
        for name, axis in _SUMMED_OVER.items():
            if name in own:
                np.einsum("bii->bi", own[name])[...] = squares[-1].sum(axis)
    return _unstacked(matrix.view, means), _unstacked(matrix.view, squares)


def _stacked(matrix: Matrix, *moments: np.ndarray) -> Iterator[list[np.ndarray]]:
    view = matrix.view
    split = functools.partial(np.split, indices_or_sections=np.cumsum(view.parts[:-1], dtype=int))
    for x in moments:
        parts = split(x, axis=view.outputs[0])
        yield [piece.stack(part) for piece, part in zip(view.pieces, parts, strict=True)]


def _unstacked(view: View, parts: list[np.ndarray]) -> np.ndarray:
    pairs = zip(view.pieces, parts, strict=True)
    return np.concatenate([piece.unstack(x) for piece, x in pairs], view.outputs[0])
