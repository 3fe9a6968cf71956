"""A user's object with a length and an index, whose rows are read when a batch needs them."""

import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.config.data import DataSettings
from orchestrator.data.build.job import TRAIN, VALIDATION
from orchestrator.data.build.split import hold_out
from orchestrator.data.cache.arrays import ArrayRows, mixed
from orchestrator.data.columns.class_target import ClassTarget
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.fields import SPLITS, Batch, Rows
from orchestrator.data.read.sources.function import items_table
from orchestrator.data.read.sources.function_call import hashes_of
from orchestrator.data.read.tables.pieces import Chunk, Origin
from orchestrator.errors import UserError

SAMPLE_ROWS = 1000
_RETURN_SPLITS = 'Return {"train": ..., "validation": ..., "test": ...} from data.source instead.'
_YIELD_ROWS = "Have data.source yield its rows, or return them as a table."
_REFUSED = {
    "group": _RETURN_SPLITS,
    "validation_path": _RETURN_SPLITS,
    "test_path": _RETURN_SPLITS,
    "folds": _YIELD_ROWS,
    "split_by": _YIELD_ROWS,
}
# A user's object need not be safe to read from several threads.
_reading = threading.Lock()


@dataclass(frozen=True)
class Selection:
    """The items of `source` at `index`."""

    source: Any
    index: np.ndarray

    def items(self, rows: np.ndarray) -> list[Any]:
        with _reading:
            return [self.source[position] for position in self.index[rows].tolist()]

    def sample(self) -> list[Any]:
        return self.items(self._sample_rows())

    def varies(self, sample: list[Any], name: str) -> bool:
        """Whether the first items of the sample come out differently when they are read again."""
        count = int(np.clip(SAMPLE_ROWS - len(sample), 4, 64))
        first = hashes_of(items_table(sample[:count], name))
        second = hashes_of(items_table(self.items(self._sample_rows()[:count]), name))
        return not np.array_equal(first, second)

    def _sample_rows(self) -> np.ndarray:
        count = len(self.index)
        if count <= SAMPLE_ROWS:
            return np.arange(count)
        return np.unique(mixed(np.arange(SAMPLE_ROWS)) % count)


@dataclass(frozen=True)
class IndexedRows:
    selection: Selection
    preprocessor: Preprocessor
    name: str

    def __len__(self) -> int:
        return len(self.selection.index)

    def take(self, rows: np.ndarray, widths: Mapping[str, int] | None = None) -> Batch:
        return self._encoded(rows).take(np.arange(rows.size).reshape(rows.shape), widths)

    def lengths(self, field: str, rows: np.ndarray) -> np.ndarray:
        return self._encoded(rows).lengths(field, np.arange(rows.size).reshape(rows.shape))

    def _encoded(self, rows: np.ndarray) -> Rows:
        rows = rows.ravel()
        if not rows.size:
            rows = np.zeros(1, np.int64)
        table = items_table(self.selection.items(rows), self.name)
        chunk = Chunk(table, Origin(self.name, "index"), pa.array(self.selection.index[rows]))
        encoded = self.preprocessor.encode_chunk(self.preprocessor.transformed(chunk), with_target=True)
        if encoded.rejected:
            raise UserError(
                f"{encoded.rejected[0]}\n"
                f"Kinds and classes were learned from {SAMPLE_ROWS:,} of its rows. "
                "Mend the row, or give the object a list `classes` of all labels."
            )
        if len(encoded.kept) != len(rows):
            raise UserError(
                "data.transform cannot add or remove rows of a source that is read as needed.\n"
                "Choose the rows in data.source instead."
            )
        return ArrayRows(encoded.arrays)


def select(sources: Mapping[str, Any], settings: DataSettings) -> dict[str, Selection]:
    """Choose each split's items.

    Reading every label is what such a source avoids, so nothing is stratified.
    """
    for key, fix in _REFUSED.items():
        if getattr(settings, key):
            raise UserError(f"data.{key} cannot be used with a source that is read as needed.\n{fix}")
    chosen = {
        split: Selection(rows, np.arange(min(len(rows), settings.limit or len(rows))))
        for split, rows in sources.items()
    }
    if "validation" not in chosen and settings.validation_fraction:
        roles = np.full(len(chosen["train"].index), TRAIN, np.uint8)
        hold_out(roles, None, None, settings.validation_fraction, settings.split_seed)
        for role in (TRAIN, VALIDATION):
            chosen[SPLITS[role]] = Selection(sources["train"], np.flatnonzero(roles == role))
    return {
        split: selection for split, selection in chosen.items() if len(selection.index) or split == "train"
    }


def with_all_classes(preprocessor: Preprocessor, source: Any) -> Preprocessor:
    """Add the classes that the sample lacks. Whole-number labels index a list `classes` of names."""
    target = preprocessor.target_column
    listed = getattr(source, "classes", None)
    if not isinstance(target, ClassTarget) or listed is None:
        return preprocessor
    labels = [str(label) for label in listed]
    if not set(target.values) <= set(labels) and all(label.isdecimal() for label in target.values):
        labels = [str(index) for index in range(len(labels))]
    return replace(preprocessor, target_column=target.with_classes(Counter([*target.values, *labels])))
