"""Rows of totals, which spreadsheets have above or below their data. They are named, and never dropped."""

import re
from collections.abc import Sequence

import pyarrow.compute as pc

from orchestrator.data.read.tables.arrays import as_text
from orchestrator.data.read.tables.names import folded
from orchestrator.data.read.tables.pieces import Chunk
from orchestrator.terminal import count

# Averages and footnotes may follow the totals.
_LAST_ROWS = 5

_TOTALS = re.compile(
    r"\W*((grand|sub-?)?totals?|sum|average|summe|gesamt(summe|ergebnis)?|totale|totaal|totalgénéral|итого"
    r"|총?합계?|[총소누]?계|전체(합계)?|평균|[合総總总小]?[計计])(\(.*\))?\W*"
)


def find_totals(first: Chunk, last: Chunk) -> list[str]:
    """Return the place and title of each such row in a file's first and last chunks. Neither is empty."""
    found = []
    for chunk, rows in ((first, range(1)), (last, range(len(last))[-_LAST_ROWS:])):
        found += [f"{chunk.place(row)}: {title!r}" for row in rows if (title := _title(chunk, row))]
    return list(dict.fromkeys(found))


def totals_warnings(found: Sequence[str]) -> list[str]:
    if not found:
        return []
    return [
        f"{count(len(found), 'row looks like a total', 'rows look like totals')}. "
        f"Such rows are read like any other, so remove those that are not data. The first is {found[0]}"
    ]


def _title(chunk: Chunk, row: int) -> str | None:
    """Return the row's first words, if they name totals and the row holds a number."""
    cells = chunk.row_texts(row)
    name = next((name for name, cell in cells.items() if re.search(r"[^\W\d]", cell)), None)
    if name is None or not _TOTALS.fullmatch(folded(cells[name])):
        return None
    has_number = any(re.search(r"\d", cell) for other, cell in cells.items() if other != name)
    # A word that other rows have there too is a category, as in a rating of "average".
    alone = pc.equal(as_text(chunk.column(name)), cells[name]).true_count == 1
    if has_number and alone:
        return cells[name]
    return None
