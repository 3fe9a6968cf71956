"""Columns that become standardised numbers: numbers, dates and vectors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.columns.date_text import DAY, read_dates
from orchestrator.data.columns.lists import read_lists
from orchestrator.data.columns.number_text import read_numbers
from orchestrator.data.fields import Field
from orchestrator.data.read.tables.arrays import reasons, shown, trimmed


@dataclass(frozen=True)
class Moments:
    """Count, mean and summed squared deviation of each position, in a form that adds without cancelling."""

    count: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    missing: int

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        count = (~np.isnan(values)).sum(axis=0)
        mean = np.nansum(values, axis=0) / np.maximum(count, 1)
        return cls(count, mean, np.nansum((values - mean) ** 2, axis=0), values.size - int(count.sum()))

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        gap = other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        deviation = self.deviation + other.deviation + gap**2 * self.count * share
        return Moments(count, self.mean + gap * share, deviation, self.missing + other.missing)


@dataclass(frozen=True)
class Standardised(Column):
    """A missing value becomes the mean. Where training rows had any, one more number marks it."""

    mean: Sequence[float] = (0.0,)
    scale: Sequence[float] = (1.0,)
    marks_missing: bool = False

    measured = True

    def read(self, cells: pa.Array) -> Encoded:
        """Return float64 [rows, n], with NaN for a missing value."""
        raise NotImplementedError

    def measure(self, cells: pa.Array) -> Moments:
        read = self.read(cells)
        return Moments.of(np.delete(read.fixed, list(read.rejected), axis=0))

    def fitted(self, total: Moments) -> Self:
        spread = np.sqrt(total.deviation / np.maximum(total.count, 1))
        # What is left of a constant's spread is rounding error.
        scale = np.where(spread > 1e-14 * np.abs(total.mean), spread, 1.0)
        return replace(self, mean=total.mean.tolist(), scale=scale.tolist(), marks_missing=total.missing > 0)

    def field(self) -> Field:
        return Field("numbers", (len(self.mean) + self.marks_missing,), "float32")

    def encode(self, cells: pa.Array) -> Encoded:
        read = self.read(cells)
        missing = np.isnan(read.fixed)
        scaled = np.where(missing, 0, np.clip((read.fixed - self.mean) / self.scale, -1e30, 1e30))
        empty = missing.any(axis=1)
        if self.marks_missing:
            scaled = np.column_stack([scaled, empty])
        else:
            for reported in read.odd.values():
                empty &= ~reported
            empty[list(read.rejected)] = False
            remark = "is missing, which it is in no training row, and counts as their mean"
            read = replace(read, odd=read.odd | {remark: empty})
        return replace(read, values=scaled.astype(np.float32))

    def describe(self) -> str:
        if self.marks_missing:
            return f"{self.kind}, missing values filled"
        return self.kind


@dataclass(frozen=True)
class Parsed(Standardised):
    """A column that is read from text.

    `strays` are the cells of the run's own data that could not be read, such as "unknown", and so count as
    missing in prediction too. None where they were too many to keep, or were not recorded.
    """

    strays: Sequence[str] | None = None

    def doubtful(self, cells: pa.Array, unreadable: np.ndarray) -> dict[int, str]:
        rows = np.flatnonzero(unreadable)
        if not len(rows):
            return {}
        known = set(self.strays or ())
        texts = trimmed(cells.take(rows)).to_pylist()
        return {
            row: f"{self.name} is {shown(cells[row])}, which is no {self.kind}"
            for row, text in zip(rows.tolist(), texts, strict=True)
            if text not in known
        }


@dataclass(frozen=True)
class NumberColumn(Parsed):
    decimal: str = "point"

    kind = "number"

    def read(self, cells: pa.Array) -> Encoded:
        readings = read_numbers(cells)
        values = readings.values(self.decimal)
        remark = f"is no number, and counts as missing; 'data.kinds=[{self.name}:category]' keeps it"
        unreadable = readings.unreadable
        return Encoded(values[:, None], odd={remark: unreadable}, doubtful=self.doubtful(cells, unreadable))


@dataclass(frozen=True)
class DateColumn(Parsed):
    """The moment, and its place in the year, the week and the day as a sine and a cosine each."""

    day_first: bool = False
    form: str | None = None

    kind = "date"

    def read(self, cells: pa.Array) -> Encoded:
        readings = read_dates(cells, self.form)
        seconds = readings.values(self.day_first)[:, None]
        angles = 2 * np.pi * (seconds / (DAY * np.array([365.2425, 7, 1])) % 1)
        unreadable = readings.present & np.isnan(seconds[:, 0])
        return Encoded(
            np.hstack([seconds, np.sin(angles), np.cos(angles)]),
            odd={"is no date, and counts as missing": unreadable},
            doubtful=self.doubtful(cells, unreadable),
        )

    def fitted(self, total: Moments) -> Self:
        column = super().fitted(total)
        # Dates from one season would have their small differences blown up.
        return replace(column, scale=[max(column.scale[0], 1.0), *[1.0] * 6])

    def describe(self) -> str:
        if self.form == "time":
            return super().describe().replace(self.kind, "time of day")
        return super().describe()


@dataclass(frozen=True)
class VectorColumn(Standardised):
    """A list of numbers a row.

    A `sparse` one ends with its last value that is not 0, so its rows may have any length.
    """

    length: int = 1
    sparse: bool = False

    kind = "vector"

    def read(self, cells: pa.Array) -> Encoded:
        lists, unreadable = read_lists(cells)
        lengths = np.diff(lists.offsets)
        if self.sparse:
            places = np.arange(len(lists.values)) - lists.offsets[:-1].repeat(lengths)
            rows = np.arange(len(cells)).repeat(lengths)
            known = places < self.length
            values = np.zeros((len(cells), self.length))
            values[rows[known], places[known]] = np.where(np.isinf(lists.values), np.nan, lists.values)[known]
            beyond = np.isin(np.arange(len(cells)), rows[~known & (lists.values != 0)])
            odd = {"has features beyond those of the training data, which are not used": beyond}
            return Encoded(values, reasons(unreadable, f"{self.name} is not a list of numbers"), odd)
        fits = lengths == self.length
        values = np.full((len(cells), self.length), np.nan)
        values[fits] = lists.values[fits.repeat(lengths)].reshape(-1, self.length)
        values[np.isinf(values)] = np.nan
        reason = f"{self.name} is not a list of {self.length} numbers"
        return Encoded(values, reasons(unreadable | (~fits & (lengths > 0)), reason))

    def describe(self) -> str:
        return super().describe().replace(self.kind, f"vector of {self.length}")
