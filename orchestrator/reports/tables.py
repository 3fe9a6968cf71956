"""Tables for a terminal and for a spreadsheet."""

import csv
import io
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from orchestrator.reports.summary import number
from orchestrator.terminal import terminal_width

_GAP = 2
_NARROWEST_FOLDED = 10
_UNLIMITED_WIDTH = 1_000_000
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


@dataclass(frozen=True)
class TableColumn:
    """A column of text.

    Attributes:
        numeric: Whether it is aligned to the right.
        folds: Whether it may fold onto more lines when the table is too wide.
    """

    heading: str
    cells: Sequence[str]
    numeric: bool = False
    folds: bool = False

    @property
    def width(self) -> int:
        return max(cell_len(printable(cell)) for cell in (self.heading, *self.cells))


def printable(text: str) -> str:
    """Replace the characters that could move a terminal's cursor or change its colours."""
    return _CONTROL.sub(" ", text)


def output_width() -> int:
    """Return the width for a table on standard output. In a pipe a row is one line, unless COLUMNS is set."""
    if sys.stdout.isatty() or "COLUMNS" in os.environ:
        return terminal_width()
    return _UNLIMITED_WIDTH


def natural_width(columns: Sequence[TableColumn]) -> int:
    return sum(column.width for column in columns) + _GAP * (len(columns) - 1)


def text_table(columns: Sequence[TableColumn], width: int) -> str:
    """Lay out the columns within `width` terminal cells, or wider if a cell would have to be cut."""
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    least_width = natural_width(columns)
    for column in columns:
        # rich would read markup and emoji codes in a plain string.
        heading = Text(printable(column.heading))
        justify: Any = "right" if column.numeric else "left"
        table.add_column(heading, justify=justify, no_wrap=not column.folds, overflow="fold")
        if column.folds:
            least_width -= max(column.width - _NARROWEST_FOLDED, 0)
    for row in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*(Text(printable(cell)) for cell in row))
    return "\n".join(_rendered_lines(table, max(width, least_width)))


def fold(text: str, width: int) -> list[str]:
    """Break a text into lines of at most `width` terminal cells."""
    return _rendered_lines(Text(printable(text)), width)


def _rendered_lines(renderable: Any, width: int) -> list[str]:
    from rich.console import Console

    console = Console(file=io.StringIO(), legacy_windows=False)
    lines = console.render_lines(renderable, console.options.update_width(width), pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def csv_table(rows: Iterable[Mapping[str, Any]]) -> str:
    rows = list(rows)
    names = list(dict.fromkeys(name for row in rows for name in row))
    output = io.StringIO()
    # With both characters as the line's end, the writer quotes a field that holds either.
    writer = csv.writer(output, lineterminator="\r\n")
    writer.writerow(map(_escape_formula, names))
    for row in rows:
        writer.writerow(_escape_formula(row.get(name)) for name in names)
    text = output.getvalue()
    if text.isascii():
        return text
    # Without the mark, Excel reads Korean in the system's legacy encoding.
    return f"\ufeff{text}"


def _escape_formula(value: Any) -> Any:
    """Quote text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) and number(value) is None:
        return f"'{value}"
    return value
