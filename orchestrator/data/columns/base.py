"""What every kind of column can do, and the count of rows that are used but deserve a warning."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from orchestrator.data.cache.arrays import Ragged
from orchestrator.data.fields import Field
from orchestrator.data.read.tables.arrays import shown
from orchestrator.data.read.tables.pieces import Chunk
from orchestrator.terminal import count

_by_row: ContextVar[dict[int, list[str]] | None] = ContextVar("oddities by row", default=None)


@dataclass(frozen=True)
class Encoded:
    """The values of one column, and what is wrong with its rows.

    `rejected` gives the reason for each row that cannot be used. `odd` marks the rows that are used but
    deserve a warning, by the warning's words. `doubtful` rows are used in training and refused in prediction.
    """

    values: np.ndarray | Ragged
    rejected: dict[int, str] = field(default_factory=dict)
    odd: dict[str, np.ndarray] = field(default_factory=dict)
    doubtful: dict[int, str] = field(default_factory=dict)

    @property
    def fixed(self) -> np.ndarray:
        assert isinstance(self.values, np.ndarray)
        return self.values


@dataclass(frozen=True)
class Column:
    """A column starts as a plan. `fitted` completes it from the sum of `measure` over the training rows."""

    name: str

    kind: ClassVar[str]
    measured: ClassVar[bool] = False
    names_files: ClassVar[bool] = False  # whether its cells may be paths, whose files are data too

    @property
    def sources(self) -> list[str]:
        """Return the names of the data's columns that it is made from."""
        return [self.name]

    def cells(self, chunk: Chunk) -> pa.Array:
        """Return what `measure` and `encode` are given."""
        return chunk.column(self.name)

    def measure(self, cells: pa.Array) -> Any:
        raise NotImplementedError

    def fitted(self, total: Any) -> Self:
        raise NotImplementedError

    def field(self) -> Field:
        raise NotImplementedError

    def encode(self, cells: pa.Array) -> Encoded:
        raise NotImplementedError

    def describe(self) -> str:
        return self.kind


@dataclass
class Oddities:
    """The warnings about rows that are used.

    Both dicts go by the words that follow the count, so that they can be stored as JSON.
    """

    counts: dict[str, int] = field(default_factory=dict)
    first: dict[str, str] = field(default_factory=dict)

    def note(self, chunk: Chunk, column: str, odd: Mapping[str, np.ndarray]) -> None:
        for remark, rows in odd.items():
            if rows.any():
                sentence = f"{column} {remark}"
                row = int(rows.argmax())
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
    """Gather each row's remarks while one table is encoded, for a caller who cannot see warnings."""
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
