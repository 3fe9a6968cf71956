"""One number for each row, or a list of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.columns.kinds import Planner, commonest
from orchestrator.data.columns.number_text import read_numbers
from orchestrator.data.columns.numeric import Standardised, VectorColumn
from orchestrator.data.columns.target import Target
from orchestrator.data.fields import Field
from orchestrator.data.read.tables.arrays import reasons, shown
from orchestrator.errors import UserError


@dataclass(frozen=True)
class NumberTarget(Target, Standardised):
    """A target of one standardised number a row, or of `length` of them."""

    decimal: str = "point"
    length: int | None = None

    kind = "number target"
    needs_survey = True

    @classmethod
    def planned(cls, names: Sequence[str], inputs: Sequence[Column], planner: Planner) -> Self:
        name = names[0]
        evidence = planner.evidence[name]
        if evidence.shapes:
            return cls(name, length=math.prod(commonest(evidence.shapes)))
        if evidence.share("other") <= 0.5:
            return cls(name, decimal=planner.decimal(name))
        if length := planner.bare_length(name):
            return cls(name, length=length)
        raise UserError(
            f"{evidence.first['other']}, and most of the target is no number either.\n"
            "Name another data.target, or learn classes with +experiment=table."
        )

    @property
    def mean_and_scale(self) -> tuple[Any, Any]:
        if len(self.mean) == 1:
            return self.mean[0], self.scale[0]
        return list(self.mean), list(self.scale)

    def read(self, cells: pa.Array) -> Encoded:
        if self.length is not None:
            values = VectorColumn(self.name, length=self.length).read(cells).fixed
            reason = f"the target {self.name} is not a list of {self.length} numbers"
            return Encoded(values, reasons(np.isnan(values).any(axis=1), reason))
        readings = read_numbers(cells)
        values = readings.values(self.decimal)
        rejected = reasons(~readings.present, f"the target {self.name} is missing")
        for row in np.flatnonzero(readings.unreadable).tolist():
            rejected[row] = f"the target {self.name} is {shown(cells[row])}, which is no number"
        return Encoded(values[:, None], rejected)

    def unusable(self, cells: pa.Array) -> dict[int, str]:
        return self.read(cells).rejected

    def field(self) -> Field:
        if self.length and self.length > 1:
            return Field("number", (self.length,), "float32")
        return Field("number", (), "float32")

    def encode(self, cells: pa.Array) -> Encoded:
        encoded = super().encode(cells)
        if self.field().shape:
            return encoded
        return replace(encoded, values=encoded.fixed[:, 0])

    def describe(self) -> str:
        if len(self.mean) == 1:
            return f"number, mean {self.mean[0]:.4g}"
        return f"{len(self.mean)} numbers"
