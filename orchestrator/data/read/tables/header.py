"""Finds the header among the first rows of a text file or a sheet, below any titles and comments."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from orchestrator.data.read.tables.arrays import MISSING_MARKS
from orchestrator.data.read.tables.names import folded, tidy
from orchestrator.data.read.tables.pieces import ReadOptions
from orchestrator.errors import UserError
from orchestrator.terminal import count, listed

HEAD_ROWS = 200
ROW_NAMES = "row names"
_COMMENT_MARKS = ("#", "%", "//", "|")
_NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?\s*")


Cells = Sequence[str]


@dataclass(frozen=True)
class Header:
    """The row that names the columns.

    Attributes:
        end: The index of the first row of data.
        titles: How many rows of titles lie above it.
        hits: How many of the wanted names it has.
        comment: The mark of the comment lines above it.
        is_data: Whether it is a row like those below.
    """

    cells: Cells
    end: int
    titles: int
    hits: int
    comment: str | None = None
    is_data: bool = False

    def require_names(self, file: str) -> None:
        if self.is_data:
            row = listed([tidy(cell)[:20] for cell in self.cells], 5)
            raise UserError(
                f"{file} has no header: its first row is data ({row}).\n"
                "Name its columns with data.columns=[a,b,...]. If these are the names, give them there."
            )

    def remark(self, file: str) -> str:
        remarks = []
        if self.titles:
            titles = count(self.titles, "title row above the header is", "title rows above the header are")
            remarks.append(f"{file}: {titles} not data.")
        if self.cells[0] == ROW_NAMES:
            remarks.append(
                f"{file}: the header is one name short, so the first column is taken for row names."
            )
        return " ".join(remarks)


def usual_width(rows: Sequence[Cells]) -> int:
    widths = Counter(map(len, filter(_filled, rows)))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def find_header(rows: Sequence[Cells], file: str, options: ReadOptions) -> Header:
    """Return the likeliest header. Raise `UserError` if all rows are empty."""
    if not any(map(_filled, rows)):
        raise UserError(f"{file} is empty.")
    marks = _comment_marks(rows, options)
    uncommented = [[] if at in marks else row for at, row in enumerate(rows)]
    header = _header_among(uncommented if any(map(_filled, uncommented)) else rows, options)
    # NumPy and others write the header itself as a comment.
    if not options.columns and (header.hits < len(options.wanted) or header.is_data):
        for commented in _commented_headers(rows, marks, options):
            if commented.hits > header.hits or (header.is_data and not header.hits):
                header = commented
    above = (mark for at, mark in marks.items() if options.columns or at < header.end - 1)
    return replace(header, comment=next(above, None))


def _commented_headers(
    rows: Sequence[Cells], marks: dict[int, str], options: ReadOptions
) -> Iterator[Header]:
    """Yield the last three comment lines and the first as headers, each with its mark and without."""
    commented = list(marks)
    for at in sorted(set(commented[:1] + commented[-3:]), reverse=True):
        unmarked = list(rows[at][1:])
        if first_name := tidy(rows[at][0]).removeprefix(marks[at]).lstrip():
            unmarked.insert(0, first_name)
        for cells in filter(_filled, (rows[at], unmarked)):
            header = _header_among([*[[]] * at, cells, *rows[at + 1 :]], options)
            if header.end == at + 1:
                yield header


def _comment_marks(rows: Sequence[Cells], options: ReadOptions) -> dict[int, str]:
    """Return the mark of each comment line at the top. A row of data may start with #1 or #fff too."""
    if options.comment == "none":
        return {}
    known = (options.comment,) if options.comment else _COMMENT_MARKS
    width = usual_width([row for row in rows if row and not row[0].startswith(known)]) or usual_width(rows)
    # Where the header is found by its names, a wrong guess costs nothing.
    any_mark = options.comment or (options.wanted and not options.columns)
    marks = {}
    for index, row in enumerate(rows):
        mark = next((mark for mark in known if row and tidy(row[0]).startswith(mark)), None)
        if mark and (any_mark or len(row) != width or row[0].lstrip(mark)[:1] in ("", " ")):
            marks[index] = mark
        elif _filled(row):
            break
    return marks


def _header_among(rows: Sequence[Cells], options: ReadOptions) -> Header:
    candidates = [index for index, row in enumerate(rows) if _filled(row)]
    wanted = set(map(folded, options.wanted))
    hits = {index: len(wanted.intersection(map(folded, rows[index]))) for index in candidates}
    width = usual_width(rows)
    first = candidates[0]
    if options.columns and (not wanted or hits[first] < len(wanted)):
        cells = list(options.columns)
        if width == len(cells) - 1:
            # These are rows to predict for, or a test split without its labels.
            cells = [cell for cell in cells if folded(cell) != folded(options.target or "")]
        if _all_folded(rows[first]) in map(_all_folded, (cells, options.columns)):
            first += 1
        found = len(wanted)
        if len(cells) != width:
            found = 0
        elif len(cells) < len(options.columns) and options.target in options.wanted:
            found -= 1
        return Header(cells, first, 0, found)
    most_hits = max(hits.values())
    fullest = max(map(_filled, rows))
    named_rows = [index for index in candidates if hits[index] == most_hits]
    # A title fills a cell or two, and may well hold a column's name.
    full_rows = [index for index in named_rows if _filled(rows[index]) > min(fullest, width) / 2]
    regular_rows = [index for index in full_rows if most_hits and len(rows[index]) == width]
    index = (regular_rows or full_rows or named_rows)[0]
    cells = list(rows[index])
    body = [row for row in rows[index + 1 :] if _filled(row) and row != rows[index]]
    if not any(_filled(row[len(cells) :]) for row in body if len(row) == width):
        # Some programs end each row, but not the header, with a delimiter.
        cells += [""] * (width - len(cells))
    elif _has_row_names(cells, body):
        cells.insert(0, ROW_NAMES)
    is_data = not options.columns and _is_data(cells, body, wanted)
    return Header(cells, index + 1, candidates.index(index), most_hits, is_data=is_data)


def _all_folded(cells: Cells) -> list[str]:
    return list(map(folded, cells))


def _has_row_names(cells: Cells, body: Sequence[Cells]) -> bool:
    """Return whether each row starts with a name or a number that the header lacks, as R writes them."""
    firsts = [row[0].strip() for row in body if len(row) == len(cells) + 1]
    are_names = all(cell.isdecimal() or not _NUMBER.fullmatch(cell) for cell in firsts)
    return len(cells) > 1 and are_names and len(set(firsts)) == len(firsts) > max(1, 0.9 * len(body))


def _is_data(cells: Cells, body: Sequence[Cells], wanted: set[str]) -> bool:
    """Return whether each cell is a number or a value that its column has again, or a wanted name is both."""
    rows = [row for row in body if len(row) == len(cells)]
    named = {at: cell.strip() for at, cell in enumerate(cells) if cell.strip() not in MISSING_MARKS}
    numbers = {at: float(cell.replace(",", ".")) for at, cell in named.items() if _NUMBER.fullmatch(cell)}
    steps = np.diff(list(numbers.values()))
    # Positions, years and wavelengths are names, though they are numbers.
    if not numbers or (len(steps) and (steps == 1).all()) or (len(steps) >= 5 and (steps > 0).all()):
        return False
    recur = {at for at, cell in named.items() if any(row[at].strip() == cell for row in rows)}
    asked = {at for at, cell in named.items() if folded(cell) in wanted}
    return bool(rows) and (named.keys() <= numbers.keys() | recur or bool(asked & recur & numbers.keys()))


def _filled(row: Cells) -> int:
    return sum(map(bool, map(str.strip, row)))
