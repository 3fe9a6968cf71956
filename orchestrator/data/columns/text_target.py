"""A text for each row, in the vocabulary of the inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa

from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.columns.kinds import Planner
from orchestrator.data.columns.target import Target
from orchestrator.data.columns.text import TextColumn
from orchestrator.data.read.tables.arrays import as_text, matches, reasons


@dataclass(frozen=True)
class TextTarget(Target, TextColumn):
    may_be_input = True

    @classmethod
    def planned(cls, names: Sequence[str], inputs: Sequence[Column], planner: Planner) -> Self:
        return cls(names[0], planner.settings.token_limit, is_target=True)

    def is_like(self, earlier: Target) -> bool:
        return False  # it shares only its vocabulary with an earlier run, and is cut where the settings say

    def unusable(self, cells: pa.Array) -> dict[int, str]:
        return reasons(matches(as_text(cells), r"[\x00-\x20]*"), f"the target {self.name} is missing")

    def encode(self, cells: pa.Array) -> Encoded:
        encoded = super().encode(cells)
        return replace(encoded, rejected=self.unusable(cells) | encoded.rejected)
