"""A column of sample weights."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.columns.number_text import read_numbers
from orchestrator.data.fields import Field
from orchestrator.data.read.tables.arrays import shown
from orchestrator.errors import UserError


@dataclass(frozen=True)
class WeightColumn(Column):
    """Weights are used as they are, and never rescaled."""

    decimal: str = "point"

    kind = "weight"
    measured = True

    def measure(self, cells: pa.Array) -> float:
        return float(self.encode(cells).fixed.sum(dtype=np.float64))

    def fitted(self, total: float) -> Self:
        if not total:
            raise UserError(
                f"No training row has a weight {self.name} above 0, so nothing would be learned.\n"
                "Name another column with data.weight."
            )
        return self

    def field(self) -> Field:
        return Field("weight", (), "float32")

    def encode(self, cells: pa.Array) -> Encoded:
        readings = read_numbers(cells)
        values = readings.values(self.decimal)
        usable = (values >= 0) & (values <= np.finfo(np.float32).max)
        rejected = {}
        for row in np.flatnonzero(~usable).tolist():
            if not readings.present[row]:
                found = "missing"
            elif values[row] < 0:
                found = f"{shown(cells[row])}, which is negative"
            else:
                found = f"{shown(cells[row])}, which is no finite number"
            rejected[row] = f"the weight {self.name} is {found}"
        return Encoded(np.where(usable, values, 0).astype(np.float32), rejected)

    def describe(self) -> str:
        return "sample weight"
