"""Several labels a row: from a list, from separated text, or from columns of 0 and 1."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.columns.items import holds_lists, lengths_of, read_items, with_label_names
from orchestrator.data.columns.kinds import Planner
from orchestrator.data.columns.labels import counted, spellings
from orchestrator.data.columns.target import (
    PREDICTION,
    Columns,
    LabelledTarget,
    counts_under,
    label_lists,
    probability_columns,
    side_by_side,
)
from orchestrator.data.fields import Field
from orchestrator.data.read.tables.arrays import reasons, shown, trimmed
from orchestrator.data.read.tables.pieces import Chunk

_SEPARATORS = ("|", ";", ",", " ")
_FLAGS = dict.fromkeys(("0", "0.", "0.0", "false", "no"), 0) | dict.fromkeys(
    ("1", "1.", "1.0", "true", "yes"), 1
)


@dataclass(frozen=True)
class LabelsTarget(LabelledTarget):
    """A target of any number of labels.

    `form` is "columns" of 0 and 1 named by `values`, a "vector" of 0 and 1, or a "list" of labels.
    """

    form: str = "list"
    separator: str | None = None

    kind = "labels"
    takes_several_columns = True

    @classmethod
    def planned(cls, names: Sequence[str], inputs: Sequence[Column], planner: Planner) -> Self:
        if len(names) > 1:
            return cls(names[0], list(names), form="columns")
        return cls(names[0], fold_case=planner.settings.fold_case)

    @property
    def sources(self) -> list[str]:
        if self.form == "columns":
            return self.classes
        return [self.name]

    def cells(self, chunk: Chunk) -> pa.Array:
        if self.form == "columns":
            return side_by_side(*map(chunk.column, self.values))
        return with_label_names(chunk, self.name)

    def count_labels(self, chunk: Chunk) -> Counter[Any]:
        """Count for each separator, as only all the rows together tell which one the file uses."""
        counts = Counter[Any]()
        if self.form == "columns":
            return counts
        cells = self.cells(chunk)
        text = trimmed(cells.filter(~holds_lists(cells)))
        for separator in _SEPARATORS:
            counts["cells", separator] = pc.match_substring(text, separator).true_count
            if len(text) or separator == _SEPARATORS[0]:
                items = read_items(cells, separator)
                labels = counted(*spellings(items.flatten()))
                lengths = Counter(lengths_of(items).tolist())
            counts.update({("label", separator, label): rows for label, rows in labels.items()})
            counts.update({("length", separator, length): rows for length, rows in lengths.items()})
        return counts

    def with_labels(self, counts: Counter[Any]) -> Self:
        if self.form == "columns":
            return self
        # A label may hold spaces, so they separate only where no other mark does.
        separator = max(_SEPARATORS[:-1], key=lambda mark: counts["cells", mark])
        if not counts["cells", separator]:
            separator = self.separator or " "
        labels = counts_under(counts, "label", separator)
        lengths = counts_under(counts, "length", separator)
        width = max(lengths, key=lengths.__getitem__)
        has_one_width = width > 1 and lengths[width] >= 0.9 * lengths.total()
        if has_one_width and _FLAGS.keys() >= set(map(str.lower, labels)):
            return replace(self, values=list(map(str, range(width))), form="vector", separator=separator)
        return replace(super().with_labels(labels), form="list", separator=separator)

    def label_warnings(self, counts: Counter[Any]) -> Iterator[str]:
        if self.form == "list":
            yield from self.warnings(counts_under(counts, "label", self.separator), "empty those cells")

    def field(self) -> Field:
        return Field("labels", (len(self.values),), "uint8", (len(self.values),))

    def encode(self, cells: pa.Array) -> Encoded:
        width = len(self.values)
        marks = np.zeros((len(cells), width), np.uint8)
        rejected: dict[int, str] = {}
        if self.form == "columns":
            for index, name in enumerate(self.values):
                column = cells.field(index)
                found = _flags(column)
                marks[:, index] = found == 1
                for row in np.flatnonzero(found < 0).tolist():
                    rejected.setdefault(row, f"the label {name} is {shown(column[row])}, not 0 or 1")
            return Encoded(marks, rejected)

        items = read_items(cells, self.separator or " ")
        lengths = lengths_of(items)
        rows = np.arange(len(cells)).repeat(lengths)
        if self.form == "vector":
            found = _flags(items.flatten())
            fits = lengths == width
            fits[rows[found < 0]] = False
            marks[fits] = found[fits[rows]].reshape(-1, width)
            return Encoded(marks, reasons(~fits, f"{self.name} is not a list of {width} zeros and ones"))

        labels, codes = spellings(items.flatten())
        ids = self.indices(labels)[codes]
        marks[rows[ids >= 0], ids[ids >= 0]] = 1
        for item in np.flatnonzero(ids < 0):
            if label := labels[codes[item]]:
                reason = f"{self.name} has {label!r}, which is not one of the run's labels"
                rejected.setdefault(int(rows[item]), reason)
        return Encoded(marks, rejected)

    def predictions(self, outputs: Columns) -> Columns:
        if "probabilities" not in outputs or outputs["probabilities"].shape[1:] != (len(self.values),):
            return {}
        probabilities = outputs.pop("probabilities")
        chosen = probabilities >= np.reshape(outputs.pop("decision_threshold", 0.5), (-1, 1))
        lists = label_lists(self.values, map(np.flatnonzero, chosen))
        return {PREDICTION: lists} | probability_columns(probabilities, self.values)

    def describe(self) -> str:
        return f"any of {len(self.values):,} labels"


def _flags(cells: pa.Array) -> np.ndarray:
    """Return 0 or 1 for each cell, and -1 for one that is neither."""
    labels, rows = spellings(cells)
    return np.array([_FLAGS.get(label.lower(), -1) for label in labels], np.int8)[rows]
