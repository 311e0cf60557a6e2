"""The table that `describe` returns, as text and as HTML."""

import dataclasses
import html
from typing import NamedTuple

_HEADINGS = ("Parameter", "Shape", "Rule", "Matrix view", "State bytes")


class Row(NamedTuple):
    """One parameter."""

    path: str
    shape: tuple[int, ...]
    rules: tuple[str, ...]
    matrix_view: str
    state_bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Description:
    """A row for each parameter. `state_bytes` includes what belongs to none, such as counters."""

    rows: tuple[Row, ...]
    parameters: int
    state_bytes: int

    def _cells(self) -> list[tuple[str, ...]]:
        shared = self.state_bytes - sum(row.state_bytes for row in self.rows)
        each = f"{self.state_bytes / max(self.parameters, 1):.2f} bytes a parameter"
        return [
            _HEADINGS,
            *(
                (r.path, str(r.shape), ", ".join(r.rules), r.matrix_view, f"{r.state_bytes:,}")
                for r in self.rows
            ),
            ("(shared)", "", "", "", f"{shared:,}"),
            ("Total", f"{self.parameters:,}", each, "", f"{self.state_bytes:,}"),
        ]

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join(
            "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])])
            for row in cells
        )

    def _repr_html_(self) -> str:
        def line(row: tuple[str, ...], tag: str) -> str:
            sides = ["left"] * (len(row) - 1) + ["right"]
            cells = (
                f'<{tag} style="text-align: {side}">{html.escape(text)}</{tag}>'
                for text, side in zip(row, sides, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        headings, *body, total = self._cells()
        return (
            f"<table><thead>{line(headings, 'th')}</thead>"
            f"<tbody>{''.join(line(row, 'td') for row in body)}</tbody>"
            f"<tfoot>{line(total, 'th')}</tfoot></table>"
        )
