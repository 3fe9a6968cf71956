"""A target that is an array, and reaches the task unchanged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.columns.kinds import Planner, commonest
from orchestrator.data.columns.lists import ArrayColumn
from orchestrator.data.columns.target import Kinds, Target
from orchestrator.data.read.tables.arrays import reasons
from orchestrator.errors import UserError


@dataclass(frozen=True)
class ArrayTarget(Target, ArrayColumn):
    kind = "array target"
    needs_survey = may_be_input = takes_kinds = True

    @classmethod
    def input_kinds(cls, names: Sequence[str], kinds: Kinds) -> Kinds:
        """Make the only column the input too, as an autoencoder needs it."""
        return kinds or dict.fromkeys(names)

    @classmethod
    def planned(cls, names: Sequence[str], inputs: Sequence[Column], planner: Planner) -> Self:
        name = names[0]
        evidence = planner.evidence[name]
        if evidence.lengths and not evidence.shapes:  # numbers with only spaces between them
            return cls(name, [commonest(evidence.lengths)])
        if not evidence.shapes and evidence.share("numbers") < 0.5:
            raise UserError(
                f"The target {name} holds no arrays or lists of numbers.\n"
                "Name another data.target. Image files can be turned into arrays by a data.source function."
            )
        column = planner.column(name, "array")
        assert isinstance(column, ArrayColumn)
        return cls(name, list(column.shape), column.dtype)

    def is_like(self, earlier: Target) -> bool:
        return super().is_like(earlier) and earlier.field().shape == self.field().shape

    def encode(self, cells: pa.Array) -> Encoded:
        encoded = super().encode(cells)
        not_finite = ~np.isfinite(encoded.fixed).all(axis=tuple(range(1, encoded.fixed.ndim)))
        rejected = reasons(not_finite, f"the target {self.name} has a value that is missing or not finite")
        return Encoded(encoded.values, rejected | encoded.rejected)

    def describe(self) -> str:
        return f"array of {super().describe()}"
