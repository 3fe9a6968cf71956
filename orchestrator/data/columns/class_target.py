"""One class for each row."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.columns.kinds import Planner
from orchestrator.data.columns.labels import are_present, spellings
from orchestrator.data.columns.lists import read_lists
from orchestrator.data.columns.target import PREDICTION, Columns, LabelledTarget, Target
from orchestrator.data.fields import Field
from orchestrator.data.read.tables.arrays import is_list, is_number, is_tensor, reasons, shown
from orchestrator.errors import UserError


@dataclass(frozen=True)
class ClassTarget(LabelledTarget):
    """A target whose classes are found while the splits are drawn, since each split gets a share of each.

    Attributes:
        typed: Whether a server gives whole-number labels as numbers.
        aliases: The class that other labels stand for, such as a ClassLabel's numbers. "" is no class.
    """

    typed: bool = False
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)

    kind = "class"
    counts_labels = False

    @classmethod
    def planned(cls, names: Sequence[str], inputs: Sequence[Column], planner: Planner) -> Self:
        return cls(names[0], fold_case=planner.settings.fold_case, typed=True)

    def is_like(self, earlier: Target) -> bool:
        return False  # that is known only once the classes are found

    @cached_property
    def numbers(self) -> dict[str, int] | None:
        """Return each label's number, if a server gives numbers. Labels such as 007 stay text."""
        if self.typed and all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", label) for label in self.values):
            return {label: int(label) for label in self.values}
        return None

    def strata(self, cells: pa.Array) -> tuple[list[str], np.ndarray]:
        if is_tensor(cells) or is_list(cells.type):
            cells = self._one_label_a_row(cells)
        labels, rows = spellings(cells)
        if self.aliases:
            labels = [self.aliases.get(self.identity(label), label) for label in labels]
        return labels, rows

    def with_classes(self, counts: Counter[str]) -> Self:
        classes = self.in_order(counts)
        numbered = [name for code, name in self.aliases.items() if code.isdecimal()]
        if set(classes) <= set(numbered):
            classes = [name for name in numbered if name in counts]
        return replace(self, values=classes)

    def field(self) -> Field:
        return Field("class", (), "int32", (len(self.values),))

    def encode(self, cells: pa.Array) -> Encoded:
        labels, rows = self.strata(cells)
        ids = self.indices(labels)[rows]
        rejected = reasons(~are_present(labels)[rows], f"the target {self.name} is missing")
        if self.values:  # before the classes are known, any label will do
            for row in np.flatnonzero(ids < 0).tolist():
                rejected.setdefault(
                    row,
                    f"the target {self.name} is {shown(cells[row])}, which is not one of the run's classes",
                )
        return Encoded(ids, rejected)

    def unusable(self, cells: pa.Array) -> dict[int, str]:
        return self.encode(cells).rejected

    def as_served(self, columns: Columns) -> Columns:
        labels = columns[PREDICTION]
        are_labels = labels.dtype == object and labels.ndim == 1 and "probability" in columns
        if self.numbers and are_labels and self.numbers.keys() >= set(labels):
            return columns | {PREDICTION: np.array([self.numbers[label] for label in labels], np.int64)}
        return columns

    def describe(self) -> str:
        return f"{len(self.values):,} classes"

    def _one_label_a_row(self, cells: pa.Array) -> pa.Array:
        """Read labels that come in lists of one, as Keras's [rows, 1] do, or one-hot."""
        if is_list(cells.type) and not is_list(cells.type.value_type):
            lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
            if lengths.max(initial=0) <= 1 and not (lengths.all() and _holds_numbers(cells)):
                return cells.flatten().take(pa.array(lengths.cumsum() - 1, mask=lengths == 0))
        lists, unreadable = read_lists(cells)
        widths = np.unique(np.diff(lists.offsets))
        if len(widths) == 1 and not unreadable.any():
            rows = lists.values.reshape(len(cells), -1)
            if widths[0] == 1:
                return pa.array(rows[:, 0])
            if np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all():
                return pa.array(rows.argmax(axis=1))
        if not len(cells):
            return pa.nulls(0)
        raise UserError(
            f"The target {self.name} holds several values a row, and is not one-hot.\n"
            "Give each row one class, or pass data.target_kind=number to learn the values."
        )


def _holds_numbers(lists: pa.Array) -> bool:
    return is_number(lists.type.value_type) or not read_lists(lists)[1].any()
