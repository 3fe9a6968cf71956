"""Tables for a terminal and for a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len, chop_cells

from orchestrator.reports.summary import number

_GAP = "  "
_NARROWEST = 10
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


@dataclass(frozen=True)
class TableColumn:
    heading: str
    cells: Sequence[str]
    numeric: bool = False
    # Whether it may fold onto more lines when the table is too wide.
    folds: bool = False

    @property
    def width(self) -> int:
        return max(cell_len(printable(cell)) for cell in (self.heading, *self.cells))


def printable(text: str) -> str:
    """Text that cannot move a terminal's cursor or change its colours."""
    return _CONTROL.sub(" ", text)


def natural_width(columns: Sequence[TableColumn]) -> int:
    return sum(column.width for column in columns) + len(_GAP) * (len(columns) - 1)


def text_table(columns: Sequence[TableColumn], width: int) -> str:
    widths = [column.width for column in columns]
    folding = [index for index, column in enumerate(columns) if column.folds]
    for _ in range(natural_width(columns) - width):
        widest = max(folding, key=widths.__getitem__, default=None)
        if widest is None or widths[widest] <= _NARROWEST:
            break
        widths[widest] -= 1
    lines = []
    for row in zip(*([column.heading, *column.cells] for column in columns), strict=True):
        folded = [_hanging(cell, room) for cell, room in zip(row, widths, strict=True)]
        for depth in range(max(map(len, folded))):
            parts = ("".join(cell[depth : depth + 1]) for cell in folded)
            lines.append(_GAP.join(map(_padded, parts, widths, columns)).rstrip())
    return "\n".join(lines)


def _hanging(text: str, width: int) -> list[str]:
    """A cell's later lines are indented, so that they do not read as rows."""
    if cell_len(printable(text)) <= width:
        return [printable(text)]
    first, *later = fold(text, width - len(_GAP))
    return [first, *(_GAP + line for line in later)]


def fold(text: str, width: int) -> list[str]:
    """Lines of at most `width` terminal cells, broken after a space or a comma where there is one."""
    lines = [""]
    for word in re.split(r"(?<=[ ,])", printable(text)):
        if cell_len(lines[-1] + word.rstrip()) <= width:
            lines[-1] += word
        else:
            lines[-1:] = [*filter(None, lines[-1:]), *chop_cells(word, width)]
    return [line.rstrip() for line in lines if line.strip()] or [""]


def _padded(text: str, width: int, column: TableColumn) -> str:
    padding = " " * (width - cell_len(text))
    return padding + text if column.numeric else text + padding


def csv_table(rows: Iterable[Mapping[str, Any]]) -> str:
    rows = list(rows)
    names = list(dict.fromkeys(name for row in rows for name in row))
    output = io.StringIO()
    # With both characters as the line's end, the writer quotes a field that holds either.
    writer = csv.writer(output, lineterminator="\r\n")
    writer.writerow(map(_inert, names))
    writer.writerows([_inert(row.get(name)) for name in names] for row in rows)
    text = output.getvalue()
    # Without the mark, Excel reads Korean in the system's legacy encoding.
    return text if text.isascii() else f"\ufeff{text}"


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) and number(value) is None:
        return f"'{value}"
    return value
