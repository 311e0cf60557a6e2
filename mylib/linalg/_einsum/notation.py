"""Reads NumPy's einsum notation into one label for each axis."""

import collections
import operator
import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from opt_einsum import get_symbol

_TERM = re.compile(r"([^\W\d_]*)(\.\.\.)?([^\W\d_]*)")


class Equation(NamedTuple):
    """An equation with no ellipsis and an explicit output, and the size of each label."""

    inputs: tuple[str, ...]
    output: str
    sizes: dict[str, int]

    def __str__(self) -> str:
        return f"{','.join(self.inputs)}->{self.output}"


def split_arguments(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts as a string, and the operands, from the usual or the interleaved form."""
    if isinstance(arguments[0], str):
        return arguments[0], arguments[1:]
    if len(arguments) < 2:
        raise ValueError("einsum: pass subscripts and operands, as in einsum('ij->i', x).")
    terms = ",".join(map(_sublist, arguments[1::2]))
    if len(arguments) % 2:
        return f"{terms}->{_sublist(arguments[-1])}", arguments[:-1:2]
    return terms, arguments[::2]


def _sublist(labels: Sequence[Any]) -> str:
    return "".join("..." if label is ... else _letter(operator.index(label)) for label in labels)


def _letter(number: int) -> str:
    """Letters that sort as the numbers do, since an implicit output is in sorted order."""
    if number < 0:
        raise ValueError(f"einsum: a subscript cannot be negative, but one is {number}.")
    letters = string.ascii_uppercase + string.ascii_lowercase
    return letters[number] if number < len(letters) else chr(0x4E00 + number)


def parse(subscripts: str, shapes: Sequence[tuple[int, ...]]) -> Equation:
    """Checks the subscripts against the shapes of the operands, and spells them out."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise _error(subscripts, f"it names {len(terms)} operands, but got {len(shapes)}")
    parts = [_split_term(subscripts, term) for term in terms]

    spans = []
    for term, (before, dots, after), shape in zip(terms, parts, shapes, strict=True):
        spans.append(len(shape) - len(before + after))
        if spans[-1] < 0 or (spans[-1] > 0 and not dots):
            raise _error(subscripts, f"{term!r} does not fit an operand of shape {shape}")
    spare = (get_symbol(i) for i in range(len(subscripts) + max(spans)))
    batch = "".join(label for label in spare if label not in subscripts)[: max(spans)]
    inputs = tuple(
        before + batch[len(batch) - span :] + after
        for (before, _, after), span in zip(parts, spans, strict=True)
    )

    uses = collections.Counter(left.replace(",", "").replace(".", ""))
    if arrow:
        before, dots, after = _split_term(subscripts, right)
        output = before + (batch if dots else "") + after
        for label in before + after:
            if label not in uses or output.count(label) > 1:
                raise _error(subscripts, f"{label!r} must be in an input, and in the output once")
    else:
        output = batch + "".join(sorted(label for label, count in uses.items() if count == 1))
    return Equation(inputs, output, _sizes(subscripts, inputs, shapes))


def _split_term(subscripts: str, term: str) -> tuple[str, str, str]:
    if not (match := _TERM.fullmatch(term)):
        raise _error(subscripts, f"{term!r} must be letters, with '...' once at most")
    return match[1], match[2] or "", match[3]


def _sizes(
    subscripts: str, inputs: Sequence[str], shapes: Sequence[tuple[int, ...]]
) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for term, shape in zip(inputs, shapes, strict=True):
        for label, size in zip(term, shape, strict=True):
            name = repr(label if label in subscripts else "...")
            if size != shape[term.index(label)]:
                raise _error(subscripts, f"the diagonal {name} needs equal sizes, not {shape}")
            known = sizes.get(label, 1)
            if 1 not in (known, size) and known != size:
                raise _error(subscripts, f"{name} has size {known} and also size {size}")
            sizes[label] = size if known == 1 else known
    return sizes


def _error(subscripts: str, problem: str) -> ValueError:
    return ValueError(f"einsum({subscripts!r}): {problem}.")
