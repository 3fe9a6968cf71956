"""Finds the header among the first rows of a text file or a sheet."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.data.names import folded
from orchestrator.data.pieces import ReadOptions
from orchestrator.errors import UserError
from orchestrator.terminal import count

HEAD_ROWS = 200


@dataclass(frozen=True)
class Header:
    """`hits` counts the wanted names in it. The data starts at row `end`, after `titles` rows of titles."""

    cells: Sequence[str]
    end: int
    titles: int
    hits: int

    def remark(self, file: str) -> str:
        titles = count(self.titles, "title row above the header is", "title rows above the header are")
        return f"{file}: {titles} not data." if self.titles else ""


def usual_width(rows: Sequence[Sequence[str]]) -> int:
    widths = Counter(len(row) for row in rows if _filled(row))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def find_header(rows: Sequence[Sequence[str]], file: str, options: ReadOptions) -> Header:
    candidates = [index for index, row in enumerate(rows) if _filled(row)]
    if not candidates:
        raise UserError(f"{file} is empty.")
    wanted = set(map(folded, options.wanted))
    hits = {index: len(wanted.intersection(map(folded, rows[index]))) for index in candidates}
    width = usual_width(rows)
    if options.columns:
        first = candidates[0]
        if not wanted or hits[first] < len(wanted):
            named = list(map(folded, rows[first])) == list(map(folded, options.columns))
            cells = list(options.columns)
            if width == len(cells) - 1 and options.target not in options.wanted:
                cells = [cell for cell in cells if folded(cell) != folded(options.target or "")]
            return Header(cells, first + named, 0, len(wanted) * (len(cells) == width))
    most_hits = max(hits.values())
    fullest = max(_filled(rows[index]) for index in candidates)
    named_rows = [index for index in candidates if hits[index] == most_hits]
    # A title fills a cell or two, and may well hold a column's name.
    full_rows = [index for index in named_rows if _filled(rows[index]) > min(fullest, width) / 2]
    regular_rows = [index for index in full_rows if most_hits and len(rows[index]) == width]
    index = (regular_rows or full_rows or named_rows)[0]
    cells = list(rows[index])
    if not any(cell.strip() for row in rows[index:] if len(row) == width for cell in row[len(cells) :]):
        # Some programs end each row, but not the header, with a delimiter.
        cells += [""] * (width - len(cells))
    return Header(cells, index + 1, candidates.index(index), most_hits)


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
