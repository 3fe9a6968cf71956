"""Columns of labels: categories, and a target's classes."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.columns.lists import read_lists
from orchestrator.data.fields import Field
from orchestrator.data.read.tables.arrays import as_text, is_list, is_number, is_tensor, reasons, shown
from orchestrator.data.read.tables.names import narrow, tidy
from orchestrator.errors import UserError
from orchestrator.terminal import count, listed

MOST_CATEGORIES = 1000
# Users and items are many, and each matters. Beyond this a one-hot batch grows too large.
MOST_CODES = 10_000
# Not "none" or "-", which are more often real classes.
_OFTEN_MEANS_MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"}


def spellings(cells: pa.Array) -> tuple[list[str], np.ndarray]:
    """The distinct labels, without the spaces around them, and each row's index among them."""
    whole_numbers = pa.types.is_integer(cells.type) and not cells.null_count
    distinct = (cells if whole_numbers else as_text(cells)).dictionary_encode()
    return [tidy(str(label)) for label in distinct.dictionary.to_pylist()], distinct.indices.to_numpy()


def counted(labels: Sequence[str], rows: np.ndarray) -> Counter[str]:
    counts = Counter[str]()
    for label, amount in zip(labels, np.bincount(rows, minlength=len(labels)).tolist(), strict=True):
        if label and amount:
            counts[label] += amount
    return counts


@dataclass(frozen=True)
class Labels(Column):
    values: Sequence[str] = ()
    fold_case: bool = True

    def identity(self, label: str) -> str:
        """What spellings of one label share. Single letters keep their case, as in classes a to Z."""
        label = re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", narrow(label))
        return label.casefold() if self.fold_case and len(label) > 1 else label

    def merged(self, counts: Counter[str]) -> list[list[str]]:
        """The spellings of each label. The commoner label comes first, and so does its commoner spelling."""
        groups: dict[str, list[str]] = {}
        for label in sorted(counts, key=lambda label: (-counts[label], label)):
            groups.setdefault(self.identity(label), []).append(label)
        return sorted(groups.values(), key=lambda group: -sum(counts[label] for label in group))

    def indices(self, labels: Iterable[str]) -> np.ndarray:
        """-1 for a label that is not known."""
        return np.array([self._index.get(self.identity(label), -1) for label in labels], np.int32)

    @cached_property
    def _index(self) -> dict[str, int]:
        return {self.identity(label): index for index, label in enumerate(self.values)}


@dataclass(frozen=True)
class CategoryColumn(Labels):
    most: int = MOST_CATEGORIES

    kind = "category"
    measured = True

    def measure(self, cells: pa.Array) -> Counter[str]:
        return counted(*spellings(cells))

    def fitted(self, total: Counter[str]) -> Self:
        commonest = [group[0] for group in self.merged(total)[: self.most]]
        return replace(self, values=sorted(commonest, key=self.identity))

    def field(self) -> Field:
        return Field("categories", (1,), "int32", (len(self.values) + 1,))

    def encode(self, cells: pa.Array) -> Encoded:
        labels, rows = spellings(cells)
        ids = self.indices(labels) + 1
        unseen = (ids == 0) & np.array([bool(label) for label in labels], bool)
        why = "has a value that no training row has"
        if len(self.values) == self.most:
            why = f"is none of its {self.most:,} commonest values"
        return Encoded(ids[rows, None], odd={f"{why}, and counts as missing": unseen[rows]})

    def describe(self) -> str:
        return f"category, {len(self.values):,} values"


@dataclass(frozen=True)
class ClassTarget(Labels):
    """`typed` says that a server gives whole-number labels as numbers.

    `aliases` has the class that other labels stand for, such as a ClassLabel's numbers. "" is no class.
    """

    typed: bool = False
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)

    kind = "class"

    @property
    def classes(self) -> list[str]:
        return list(self.values)

    @cached_property
    def numbers(self) -> dict[str, int] | None:
        """Each label's number, if a server gives numbers. Labels such as 007 stay text."""
        are_whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", label) for label in self.values)
        return {label: int(label) for label in self.values} if self.typed and are_whole else None

    def spellings(self, cells: pa.Array) -> tuple[list[str], np.ndarray]:
        labels, rows = spellings(
            self._one_label_a_row(cells) if is_tensor(cells) or is_list(cells.type) else cells
        )
        return [
            self.aliases.get(self.identity(label), label) for label in labels
        ] if self.aliases else labels, rows

    def with_classes(self, counts: Counter[str]) -> Self:
        classes = [group[0] for group in self.merged(counts)]
        numbered = [name for code, name in self.aliases.items() if code.isdecimal()]
        if set(classes) <= set(numbered):
            return replace(self, values=[name for name in numbered if name in counts])
        numeric = all(re.fullmatch(r"[+-]?\d+(\.\d+)?", label) for label in classes)
        return replace(self, values=sorted(sorted(classes), key=float if numeric else self.identity))

    def warnings(self, counts: Counter[str], if_missing: str, unit: str = "row") -> Iterator[str]:
        """Classes that the user may not have meant. `if_missing` says what to do about one such as NA."""
        groups = self.merged(counts)
        if merged := [" = ".join(group) for group in groups if len(group) > 1]:
            yield (
                f"Spellings that count as one class: {listed(merged, 5, '; ')}. "
                "data.fold_case=false keeps letter cases apart."
            )
        known = set(self.values)
        if twins := [label for label in self.values if label[-1] in ".,;" and label[:-1] in known]:
            yield f"{twins[0]!r} and {twins[0][:-1]!r} are two classes. If they are one, mend the data."
        for group in groups:
            if group[0].casefold() in _OFTEN_MEANS_MISSING:
                amount = count(sum(counts[label] for label in group), unit)
                found = f"{group[0]!r} is a class of {self.name}, in {amount}."
                yield f"{found} If it means no label, {if_missing}."

    def field(self) -> Field:
        return Field("class", (), "int32", (len(self.values),))

    def encode(self, cells: pa.Array) -> Encoded:
        labels, rows = self.spellings(cells)
        ids = self.indices(labels)[rows]
        missing = np.array([not label for label in labels], bool)[rows]
        rejected = reasons(missing, f"the target {self.name} is missing")
        # Before the classes are known, any label will do.
        for row in np.flatnonzero(ids < 0).tolist() if self.values else ():
            rejected.setdefault(
                row, f"the target {self.name} is {shown(cells[row])}, which is not one of the run's classes"
            )
        return Encoded(ids, rejected)

    def describe(self) -> str:
        return f"{len(self.values):,} classes"

    def _one_label_a_row(self, cells: pa.Array) -> pa.Array:
        """Labels may come in lists of one, as Keras's [rows, 1] do, or one-hot."""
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
