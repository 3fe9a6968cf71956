"""Several targets a row, each a class or a number, of which any but one may be missing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.columns.class_target import ClassTarget
from orchestrator.data.columns.kinds import FEW_VALUES, Planner
from orchestrator.data.columns.labels import are_present, counted
from orchestrator.data.columns.number_target import NumberTarget
from orchestrator.data.columns.number_text import read_numbers
from orchestrator.data.columns.numeric import Moments
from orchestrator.data.columns.target import (
    MOST_LABELS,
    PREDICTION,
    Columns,
    Target,
    class_columns,
    counts_under,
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
    """A target of several columns.

    Each sequence has an entry for each column. `values` are its classes, or None for a number.

    A row is stored as floats: a class's index, a standardised number, or NaN where the cell is empty.
    """

    names: Sequence[str] = ()
    values: Sequence[Sequence[str] | None] = ()
    decimals: Sequence[str] = ()
    mean: Sequence[float] = ()
    scale: Sequence[float] = ()
    fold_case: bool = True

    kind = "several"
    measured = takes_several_columns = needs_survey = takes_kinds = counts_labels = True

    @classmethod
    def planned(cls, names: Sequence[str], inputs: Sequence[Column], planner: Planner) -> Self:
        values: list[Sequence[str] | None] = []
        decimals = []
        for name in names:
            if _is_number(name, planner):
                values.append(None)
                decimals.append(planner.decimal(name))
            else:
                values.append([])
                decimals.append("point")
        mean = [0.0] * len(names)
        scale = [1.0] * len(names)
        return cls(names[0], list(names), values, decimals, mean, scale, planner.settings.fold_case)

    @property
    def sources(self) -> list[str]:
        return list(self.names)

    @cached_property
    def parts(self) -> list[ClassTarget | NumberTarget]:
        """Return each column as a target of its own."""
        parts: list[ClassTarget | NumberTarget] = []
        for name, values, decimal, mean, scale in zip(
            self.names, self.values, self.decimals, self.mean, self.scale, strict=True
        ):
            if values is None:
                parts.append(NumberTarget(name, [mean], [scale], decimal=decimal))
            else:
                parts.append(ClassTarget(name, values, self.fold_case, typed=True))
        return parts

    @property
    def _class_parts(self) -> list[ClassTarget]:
        return [part for part in self.parts if isinstance(part, ClassTarget)]

    def cells(self, chunk: Chunk) -> pa.Array:
        return side_by_side(*map(chunk.column, self.names))

    def count_labels(self, chunk: Chunk) -> Counter[Any]:
        counts = Counter[Any]()
        for part in self._class_parts:
            for label, rows in counted(*part.strata(chunk.column(part.name))).items():
                counts[part.name, label] = rows
        return counts

    def with_labels(self, counts: Counter[Any]) -> Self:
        found = {part.name: part.covering(counts_under(counts, part.name)) for part in self._class_parts}
        for name, classes in found.items():
            if not 2 <= len(classes) <= MOST_LABELS:
                raise UserError(
                    f"The target {name} has {len(classes):,} different values, and classes need 2 to "
                    f"{MOST_LABELS:,}.\n"
                    f"Leave it out of data.target, or pass 'data.kinds=[{name}:number]'."
                )
        return replace(self, values=list(map(found.get, self.names)))

    def label_warnings(self, counts: Counter[Any]) -> Iterator[str]:
        for part in self._class_parts:
            yield from part.warnings(counts_under(counts, part.name), "empty those cells")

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
        mean = np.where(is_number, scaled.mean, 0)
        scale = np.where(is_number, scaled.scale, 1)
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

    def as_served(self, columns: Columns) -> Columns:
        served = dict(columns)
        for part in self._class_parts:
            key = f"{PREDICTION}_{part.name}"
            if part.numbers and key in columns:
                served[key] = np.array([part.numbers[label] for label in columns[key]], np.int64)
        return served

    def describe(self) -> str:
        descriptions = []
        for part in self.parts:
            words = f"{part.name}: {part.describe()}"
            if part.classes:
                words += f" ({listed(part.classes, 5)})"
            descriptions.append(words)
        return "; ".join(descriptions)

    def _read(self, cells: pa.Array) -> Encoded:
        """Read classes as indices, and numbers in the user's units.

        A cell that is not empty must be readable.
        """
        values = np.full((len(cells), len(self.names)), np.nan)
        rejected = dict[int, str]()
        for index, part in enumerate(self.parts):
            own = cells.field(index)
            if isinstance(part, ClassTarget):
                labels, rows = part.strata(own)
                read = part.encode(own)
                present = are_present(labels)[rows]
            else:
                read = part.read(own)
                present = read_numbers(own).present
            values[present, index] = read.fixed.reshape(-1)[present]
            rejected = {row: reason for row, reason in read.rejected.items() if present[row]} | rejected
        return Encoded(values, reasons(np.isnan(values).all(axis=1), "every target is missing") | rejected)


def _is_number(name: str, planner: Planner) -> bool:
    """Whether one of the targets is a number.

    Unless `data.kinds` says otherwise, text is a class, and so are a few whole numbers if numbers were not
    asked for.
    """
    told = planner.settings.kind_by_column()
    if found := find([name], list(told)):
        kind = told[found[name]]
        if kind not in ("number", "category"):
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
