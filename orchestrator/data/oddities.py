"""Rows that are used but deserve a word, such as text that was cut: counted, and said once."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from orchestrator.data.columns.base import shown
from orchestrator.data.pieces import Chunk
from orchestrator.terminal import count

_by_row: ContextVar[dict[int, list[str]] | None] = ContextVar("oddities by row", default=None)


@dataclass
class Oddities:
    """Both dicts go by the words that follow the count, so that they can be stored as JSON."""

    counts: dict[str, int] = field(default_factory=dict)
    first: dict[str, str] = field(default_factory=dict)

    def note(self, chunk: Chunk, column: str, odd: Mapping[str, np.ndarray]) -> None:
        for remark, rows in odd.items():
            if rows.any():
                sentence, row = f"{column} {remark}", int(rows.argmax())
                self.counts[sentence] = int(rows.sum())
                self.first[sentence] = f"{chunk.place(row)}: {shown(chunk.column(column)[row])}"

    def __add__(self, other: "Oddities") -> "Oddities":
        return Oddities(dict(Counter(self.counts) + Counter(other.counts)), other.first | self.first)

    def sentences(self) -> list[str]:
        return [
            f"In {count(rows, 'row')}, {words}. The first is {self.first[words]}"
            for words, rows in self.counts.items()
        ]


@contextmanager
def oddities_by_row() -> Iterator[dict[int, list[str]]]:
    """Gathers each row's remarks while one table is encoded, for a caller who cannot see warnings."""
    found: dict[int, list[str]] = {}
    token = _by_row.set(found)
    try:
        yield found
    finally:
        _by_row.reset(token)


def report_rows(column: str, odd: Mapping[str, np.ndarray]) -> None:
    if (found := _by_row.get()) is not None:
        for remark, rows in odd.items():
            for row in np.flatnonzero(rows).tolist():
                # What follows a semicolon is advice on training.
                found.setdefault(row, []).append(f"{column} {remark.partition(';')[0]}.")
