"""Narrow a failing batch down to its rows and cells.

Rows are replaced by sound ones, and never removed. Shapes, dropout masks and the number of rows that batch
normalisation sees then stay as they were.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from orchestrator.data.fields import Batch, row_count

MOST_ROWS = 16
_MOST_CELLS = 3
_OWN_ROWS_TRIED = 8
_EXTREME = 100  # times as far from the median as nine tenths of the batch

Fails = Callable[[Batch], bool]
Item = TypeVar("Item")


class Cell(NamedTuple):
    """Part of a row: one value of a vector, or else the whole of an array."""

    array: str
    column: int | None = None

    def at(self, row: int | slice) -> tuple:
        if self.column is None:
            return (row,)
        return (row, self.column)


@dataclass(frozen=True)
class RowSearch:
    """`batch` fails, and `filler` is a batch of its shape that does not."""

    batch: Batch
    filler: Batch
    fails: Fails

    @classmethod
    def of(cls, batch: Batch, others: Iterable[Batch], fails: Fails) -> "RowSearch | None":
        """Find a filler among the `others` and copies of its own rows, or return None if they all fail."""
        count = row_count(batch)
        alike = (
            {name: other[name][np.arange(count) % len(other[name])] for name in batch}
            for other in others
            if all(other[name].shape[1:] == values.shape[1:] for name, values in batch.items())
        )
        own = np.unique(np.linspace(0, count - 1, _OWN_ROWS_TRIED).astype(int))
        copies = ({name: values[[row] * count] for name, values in batch.items()} for row in own)
        for filler in itertools.chain(alike, copies):
            if not fails(filler):
                return cls(batch, filler, fails)
        return None

    def with_only(self, rows: Sequence[int]) -> Batch:
        return _overlaid(self.filler, self.batch, rows)

    def culprits(self) -> tuple[list[int], bool]:
        """Return up to `MOST_ROWS` rows that each spoil a sound batch, and whether the rest is sound."""
        rows = _each_enough(range(row_count(self.batch)), lambda some: self.fails(self.with_only(some)))
        found = list(itertools.islice(rows, MOST_ROWS))
        return found, bool(found) and not self.fails(_overlaid(self.batch, self.filler, found))

    def offending_cells(self, row: int) -> list[Cell]:
        """Return the cells of which any one, replaced, mends the row, or else those that are not finite."""

        def mends(cells: Sequence[Cell]) -> bool:
            batch = self.with_only([row])
            for cell in cells:
                batch[cell.array][cell.at(row)] = self.filler[cell.array][cell.at(row)]
            return not self.fails(batch)

        found = list(itertools.islice(_each_enough(_cells_of(self.batch), mends), _MOST_CELLS + 1))
        if 0 < len(found) <= _MOST_CELLS:
            return found
        return cells_not_finite(self.batch, row)


def cells_not_finite(batch: Batch, row: int) -> list[Cell]:
    floats = {name: values for name, values in batch.items() if values.dtype.kind == "f"}
    found = (cell for cell in _cells_of(floats) if not np.isfinite(batch[cell.array][cell.at(row)]).all())
    return list(itertools.islice(found, _MOST_CELLS))


def is_extreme(batch: Batch, row: int, cell: Cell) -> bool:
    """Return whether the cell is far beyond those of the other rows. Among equal values, nothing is."""
    if batch[cell.array].dtype.kind not in "fiu" or row_count(batch) < 3:
        return False
    values = batch[cell.array][cell.at(slice(None))].astype(np.float64).reshape(row_count(batch), -1)
    distances = np.abs(values - np.median(values)).max(axis=1)
    usual = np.percentile(np.delete(distances, row), 90)
    return bool(distances[row] > _EXTREME * usual > 0)


def _cells_of(batch: Batch) -> list[Cell]:
    cells = []
    for name, values in batch.items():
        if values.ndim == 2:
            cells += [Cell(name, column) for column in range(values.shape[1])]
        else:
            cells.append(Cell(name))
    return cells


def _overlaid(base: Batch, other: Batch, rows: Sequence[int]) -> Batch:
    """Return a copy of `base` with these rows from `other`."""
    chosen = np.isin(np.arange(row_count(base)), rows)
    return {
        name: np.where(chosen.reshape(-1, *[1] * (values.ndim - 1)), other[name], values)
        for name, values in base.items()
    }


def _each_enough(items: Sequence[Item], suffices: Callable[[Sequence[Item]], bool]) -> Iterator[Item]:
    """Yield the items that suffice alone, by halving. Any set that holds one of them must suffice too."""
    if not suffices(items):
        return
    if len(items) == 1:
        yield items[0]
        return
    middle = len(items) // 2
    yield from _each_enough(items[:middle], suffices)
    yield from _each_enough(items[middle:], suffices)
