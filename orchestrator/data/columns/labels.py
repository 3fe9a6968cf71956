"""Columns of labels: how they are spelled, merged and ordered."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.fields import Field
from orchestrator.data.read.tables.arrays import as_text
from orchestrator.data.read.tables.names import narrow, tidy
from orchestrator.terminal import count, listed

MOST_CATEGORIES = 1000
# Users and items are many, and each matters. Beyond this a one-hot batch grows too large.
MOST_CODES = 10_000
# Not "none" or "-", which are more often real classes.
_OFTEN_MEANS_MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"}


def spellings(cells: pa.Array) -> tuple[list[str], np.ndarray]:
    """Return the distinct labels, without the spaces around them, and each row's index among them."""
    if cells.null_count or not pa.types.is_integer(cells.type):
        cells = as_text(cells)
    distinct = cells.dictionary_encode()
    return [tidy(str(label)) for label in distinct.dictionary.to_pylist()], distinct.indices.to_numpy()


def are_present(labels: Sequence[str]) -> np.ndarray:
    return np.array(list(map(bool, labels)), bool)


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
        """Return what spellings of one label share. Single letters keep their case, as in classes a to Z."""
        label = re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", narrow(label))
        if self.fold_case and len(label) > 1:
            return label.casefold()
        return label

    def merged(self, counts: Counter[str]) -> list[list[str]]:
        """Group the spellings of each label. The commoner label and spelling come first."""
        groups: dict[str, list[str]] = {}
        for label in sorted(counts, key=lambda label: (-counts[label], label)):
            groups.setdefault(self.identity(label), []).append(label)
        return sorted(groups.values(), key=lambda group: -sum(counts[label] for label in group))

    def indices(self, labels: Iterable[str]) -> np.ndarray:
        """Return each label's index in `values`, and -1 for one that is not there."""
        return np.array([self._index.get(self.identity(label), -1) for label in labels], np.int32)

    def in_order(self, counts: Counter[str]) -> list[str]:
        """Sort the commonest spelling of each label: by value if all are numbers, and else by name."""
        labels = sorted(group[0] for group in self.merged(counts))
        if all(re.fullmatch(r"[+-]?\d+(\.\d+)?", label) for label in labels):
            return sorted(labels, key=float)
        return sorted(labels, key=self.identity)

    def covering(self, counts: Counter[str]) -> list[str]:
        """Return `values` if they include all the labels that were counted, and else those in order."""
        if (self.indices(counts) >= 0).all():
            return list(self.values)
        return self.in_order(counts)

    def warnings(self, counts: Counter[str], if_missing: str, unit: str = "row") -> Iterator[str]:
        """Warn of classes that the user may not have meant. `if_missing` is the advice for one such as NA."""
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
                yield (
                    f"{group[0]!r} is a class of {self.name}, in {amount}. "
                    f"If it means no label, {if_missing}."
                )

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
        unseen = (ids == 0) & are_present(labels)
        why = "has a value that no training row has"
        if len(self.values) == self.most:
            why = f"is none of its {self.most:,} commonest values"
        return Encoded(ids[rows, None], odd={f"{why}, and counts as missing": unseen[rows]})

    def describe(self) -> str:
        return f"category, {len(self.values):,} values"
