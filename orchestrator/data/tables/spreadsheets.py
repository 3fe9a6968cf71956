"""Tables laid out for people: finds the header below any titles, and names rows of totals."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow.compute as pc

from orchestrator.data.tables.arrays import as_text, cell_text
from orchestrator.data.tables.names import folded
from orchestrator.data.tables.pieces import Chunk, ReadOptions
from orchestrator.errors import UserError
from orchestrator.terminal import count

HEAD_ROWS = 200
# Averages and footnotes may follow the totals.
_LAST_ROWS = 5
_TOTALS = re.compile(
    r"\W*((grand|sub-?)?totals?|sum|average|summe|gesamt(summe|ergebnis)?|totale|totaal|totalgénéral|итого"
    r"|총?합계?|[총소누]?계|전체(합계)?|평균|[合総總总小]?[計计])(\(.*\))?\W*"
)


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


def find_totals(first: Chunk, last: Chunk) -> list[str]:
    """The place and title of each such row, from a file's first and last chunks. Neither is empty."""
    rows = [(first, 0), *((last, row) for row in range(len(last))[-_LAST_ROWS:])]
    found = (f"{chunk.place(row)}: {title!r}" for chunk, row in rows if (title := _title(chunk, row)))
    return list(dict.fromkeys(found))


def totals_warnings(found: Sequence[str]) -> list[str]:
    if not found:
        return []
    return [
        f"{count(len(found), 'row looks like a total', 'rows look like totals')}. "
        f"Such rows are read like any other, so remove those that are not data. The first is {found[0]}"
    ]


def _title(chunk: Chunk, row: int) -> str | None:
    """The row's first words, if they name totals and the row holds a number."""
    cells = {name: cell_text(chunk.table[name][row].as_py()) for name in chunk.table.column_names}
    name = next((name for name, cell in cells.items() if re.search(r"[^\W\d]", cell)), None)
    if name is None or not _TOTALS.fullmatch(folded(cells[name])):
        return None
    has_number = any(re.search(r"\d", cell) for other, cell in cells.items() if other != name)
    # A word that other rows have there too is a category, as in a rating of "average".
    alone = pc.equal(as_text(chunk.column(name)), cells[name]).true_count == 1
    return cells[name] if has_number and alone else None
