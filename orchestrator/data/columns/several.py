"""Several targets a row, each a class or a number, of which any but one may be missing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.columns.kinds import FEW_VALUES, Planner
from orchestrator.data.columns.labels import ClassTarget, counted
from orchestrator.data.columns.number_text import read_numbers
from orchestrator.data.columns.numeric import Moments, NumberTarget
from orchestrator.data.columns.target import (
    MOST_LABELS,
    PREDICTION,
    Columns,
    Target,
    class_columns,
    classes_for,
    side_by_side,
)
from orchestrator.data.fields import Field
from orchestrator.data.read.tables.arrays import reasons
from orchestrator.data.read.tables.names import find
from orchestrator.data.read.tables.pieces import Chunk
from orchestrator.errors import UserError
from orchestrator.terminal import listed


@dataclass(frozen=True)
class SeveralTargets(Target):
    """Each sequence has an entry for each column. `values` are its classes, or None for a number.

    A row is stored as floats: a class's index, a standardised number, or NaN where the cell is empty.
    """

    names: Sequence[str] = ()
    values: Sequence[Sequence[str] | None] = ()
    decimals: Sequence[str] = ()
    mean: Sequence[float] = ()
    scale: Sequence[float] = ()
    fold_case: bool = True

    kind = "several"
    measured = takes_several_columns = needs_survey = True

    @classmethod
    def planned(cls, names: Sequence[str], inputs: Sequence[Column], planner: Planner) -> Self:
        are_numbers = {name: _is_number(name, planner) for name in names}
        return cls(
            names[0],
            list(names),
            [None if are_numbers[name] else [] for name in names],
            [planner.decimal(name) if are_numbers[name] else "point" for name in names],
            [0.0] * len(names),
            [1.0] * len(names),
            planner.settings.fold_case,
        )

    @property
    def sources(self) -> list[str]:
        return list(self.names)

    @cached_property
    def parts(self) -> list[ClassTarget | NumberTarget]:
        """Each column as a target of its own."""
        return [
            NumberTarget(name, [mean], [scale], decimal=decimal)
            if values is None
            else ClassTarget(name, values, self.fold_case, typed=True)
            for name, values, decimal, mean, scale in zip(
                self.names, self.values, self.decimals, self.mean, self.scale, strict=True
            )
        ]

    def cells(self, chunk: Chunk) -> pa.Array:
        return side_by_side(chunk, self.names)

    def count_labels(self, chunk: Chunk) -> Counter[Any]:
        return Counter(
            {
                (part.name, label): rows
                for part in self.parts
                if isinstance(part, ClassTarget)
                for label, rows in counted(*part.spellings(chunk.column(part.name))).items()
            }
        )

    def with_labels(self, counts: Counter[Any]) -> Self:
        values = list(self.values)
        for index, (name, earlier) in enumerate(zip(self.names, self.values, strict=True)):
            if earlier is not None:
                values[index] = classes = classes_for(_of_column(counts, name), earlier, self.fold_case)
                if not 2 <= len(classes) <= MOST_LABELS:
                    raise UserError(
                        f"The target {name} has {len(classes):,} different values, and classes need 2 to "
                        f"{MOST_LABELS:,}.\n"
                        f"Leave it out of data.target, or pass 'data.kinds=[{name}:number]'."
                    )
        return replace(self, values=values)

    def label_warnings(self, counts: Counter[Any]) -> Iterator[str]:
        for part in self.parts:
            if isinstance(part, ClassTarget):
                yield from part.warnings(_of_column(counts, part.name), "empty those cells")

    def measure(self, cells: pa.Array) -> Moments:
        return Moments.of(self._read(cells).fixed)

    def fitted(self, total: Moments) -> Self:
        if not total.count.all():
            raise UserError(
                f"No training row has a value of the target {self.names[int(total.count.argmin())]}.\n"
                "Leave it out of data.target."
            )
        scaled = NumberTarget(self.name).fitted(total)
        is_number = [values is None for values in self.values]
        mean, scale = np.where(is_number, scaled.mean, 0), np.where(is_number, scaled.scale, 1)
        return replace(self, mean=mean.tolist(), scale=scale.tolist())

    def field(self) -> Field:
        sizes = tuple(len(values or ()) for values in self.values)
        return Field("several", (len(sizes),), "float32", sizes)

    def encode(self, cells: pa.Array) -> Encoded:
        read = self._read(cells)
        scaled = np.clip((read.fixed - self.mean) / self.scale, -1e30, 1e30)
        return replace(read, values=scaled.astype(np.float32))

    def predictions(self, outputs: Columns) -> Columns:
        columns: Columns = {}
        for index, (name, classes) in enumerate(zip(self.names, self.values, strict=True)):
            if classes and f"probabilities_{index}" in outputs:
                columns |= class_columns(outputs.pop(f"probabilities_{index}"), classes, suffix=f"_{name}")
            elif f"value_{index}" in outputs:
                columns[f"{PREDICTION}_{name}"] = outputs.pop(f"value_{index}")
        return columns

    def typed(self, columns: Columns) -> Columns:
        return columns | {
            key: np.array([part.numbers[label] for label in columns[key]], np.int64)
            for part in self.parts
            if isinstance(part, ClassTarget)
            and part.numbers
            and (key := f"{PREDICTION}_{part.name}") in columns
        }

    def describe(self) -> str:
        return "; ".join(
            f"{part.name}: {part.describe()}" + (f" ({listed(part.classes, 5)})" if part.classes else "")
            for part in self.parts
        )

    def _read(self, cells: pa.Array) -> Encoded:
        """Classes' indices and numbers in the user's units. A cell that is not empty must be readable."""
        values, rejected = np.full((len(cells), len(self.names)), np.nan), dict[int, str]()
        for index, part in enumerate(self.parts):
            own = cells.field(index)
            if isinstance(part, ClassTarget):
                labels, rows = part.spellings(own)
                read, present = part.encode(own), np.array(list(map(bool, labels)), bool)[rows]
            else:
                read, present = part.read(own), read_numbers(own).present
            values[present, index] = read.fixed.reshape(-1)[present]
            rejected = {row: reason for row, reason in read.rejected.items() if present[row]} | rejected
        return Encoded(values, reasons(np.isnan(values).all(axis=1), "every target is missing") | rejected)


def _of_column(counts: Counter[Any], name: str) -> Counter[str]:
    return Counter({label: rows for (column, label), rows in counts.items() if column == name})


def _is_number(name: str, planner: Planner) -> bool:
    """As `data.kinds` says. Else text is a class, as are a few whole numbers unless numbers were asked."""
    told = planner.settings.kind_by_column()
    if found := find([name], list(told)):
        if (kind := told[found[name]]) not in ("number", "category"):
            raise UserError(
                f"data.kinds gives the target {name} the kind {kind}.\nGive it number or category."
            )
        return kind == "number"
    evidence = planner.evidence[name]
    if evidence.shapes:
        raise UserError(f"The target {name} holds lists, and one of several targets is a class or a number.")
    if evidence.share("numbers") <= 0.5:
        return False
    is_quantity = evidence.counts["fractions"] or len(evidence.distinct) > FEW_VALUES
    return bool(is_quantity) or planner.settings.target_kind == "number"
