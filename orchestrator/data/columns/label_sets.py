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
    """`form` is "columns" of 0 and 1 named by `values`, a "vector" of 0 and 1, or a "list" of labels."""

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
        return list(self.values) if self.form == "columns" else [self.name]

    def cells(self, chunk: Chunk) -> pa.Array:
        return (
            side_by_side(chunk, self.values) if self.form == "columns" else with_label_names(chunk, self.name)
        )

    def count_labels(self, chunk: Chunk) -> Counter[Any]:
        """For each separator, as only all the rows together tell which one the file uses."""
        counts = Counter[Any]()
        if self.form == "columns":
            return counts
        cells = self.cells(chunk)
        text = trimmed(cells.filter(~holds_lists(cells)))
        for separator in _SEPARATORS:
            counts["cells", separator, None] = pc.match_substring(text, separator).true_count
            if len(text) or separator == _SEPARATORS[0]:
                items = read_items(cells, separator)
                labels, lengths = counted(*spellings(items.flatten())), Counter(lengths_of(items).tolist())
            counts.update({("label", separator, label): rows for label, rows in labels.items()})
            counts.update({("length", separator, length): rows for length, rows in lengths.items()})
        return counts

    def with_labels(self, counts: Counter[Any]) -> Self:
        if self.form == "columns":
            return self
        # A label may hold spaces, so they separate only where no other mark does.
        found = max(_SEPARATORS[:-1], key=lambda mark: counts["cells", mark, None])
        separator = found if counts["cells", found, None] else self.separator or " "
        labels, lengths = _counts_of("label", separator, counts), _counts_of("length", separator, counts)
        width = max(lengths, key=lengths.__getitem__)
        if (
            width > 1
            and lengths[width] >= 0.9 * lengths.total()
            and _FLAGS.keys() >= set(map(str.lower, labels))
        ):
            return replace(self, values=list(map(str, range(width))), form="vector", separator=separator)
        return replace(super().with_labels(labels), form="list", separator=separator)

    def label_warnings(self, counts: Counter[Any]) -> Iterator[str]:
        if self.form == "list":
            yield from self.as_classes.warnings(
                _counts_of("label", self.separator, counts), "empty those cells"
            )

    def field(self) -> Field:
        return Field("labels", (len(self.values),), "uint8", (len(self.values),))

    def encode(self, cells: pa.Array) -> Encoded:
        marks, rejected = np.zeros((len(cells), len(self.values)), np.uint8), dict[int, str]()
        if self.form == "columns":
            for index, name in enumerate(self.values):
                marks[:, index] = (found := _flags(cells.field(index))) == 1
                for row in np.flatnonzero(found < 0).tolist():
                    rejected.setdefault(
                        row, f"the label {name} is {shown(cells.field(index)[row])}, not 0 or 1"
                    )
            return Encoded(marks, rejected)
        items = read_items(cells, self.separator or " ")
        lengths = lengths_of(items)
        rows = np.arange(len(cells)).repeat(lengths)
        if self.form == "vector":
            found, fits = _flags(items.flatten()), lengths == len(self.values)
            fits[rows[found < 0]] = False
            marks[fits] = found[fits[rows]].reshape(-1, len(self.values))
            return Encoded(
                marks, reasons(~fits, f"{self.name} is not a list of {len(self.values)} zeros and ones")
            )
        labels, codes = spellings(items.flatten())
        ids = self.indices(labels)[codes]
        marks[rows[ids >= 0], ids[ids >= 0]] = 1
        for row, code in zip(rows[ids < 0].tolist(), codes[ids < 0].tolist(), strict=True):
            if labels[code]:
                rejected.setdefault(
                    row, f"{self.name} has {labels[code]!r}, which is not one of the run's labels"
                )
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


def _counts_of(what: str, separator: str | None, counts: Counter[Any]) -> Counter[Any]:
    return Counter({key[2]: rows for key, rows in counts.items() if key[:2] == (what, separator)})


def _flags(cells: pa.Array) -> np.ndarray:
    """0 or 1 for each cell, and -1 for one that is neither."""
    labels, rows = spellings(cells)
    return np.array([_FLAGS.get(label.lower(), -1) for label in labels], np.int8)[rows]
