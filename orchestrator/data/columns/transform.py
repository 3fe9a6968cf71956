"""The user's preparation step: an Arrow batch in, an Arrow batch out."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.config.user_code import import_object
from orchestrator.data.columns.number_text import read_numbers
from orchestrator.data.read.tables import names
from orchestrator.data.read.tables.arrays import shown, table_of
from orchestrator.data.read.tables.pieces import Chunk
from orchestrator.errors import UserError
from orchestrator.runtime.devices.import_hook import quiet_imports


@dataclass(frozen=True)
class Transform:
    """The user's function, and the columns that it gets.

    The step sees the same columns in training and in prediction: under the names in `kinds`, and with those
    in `numbers` as numbers, whatever the file's format. Each has its type and its decimal mark.
    """

    function: str
    kinds: dict[str, str]
    numbers: dict[str, list[str]]

    def apply(self, chunk: Chunk) -> Chunk:
        with quiet_imports():
            result = import_object(self.function)(self._batch(chunk))
        table = self._table(result)
        if len(table) == len(chunk):
            return replace(chunk, table=table)
        # Which rows are left is not known, so they are counted from the batch's first.
        start = chunk.place(0) if len(chunk) else chunk.origin.file
        rows = (np.arange(len(table)) + 1).astype(str)
        places = np.char.add(f"{self.function}'s output from {start} on, row ", rows)
        return Chunk(table, chunk.origin, pa.array(places, pa.string()), chunk.rejected)

    def unreadable(self, chunk: Chunk) -> dict[int, str]:
        """Find the rows with a word in a column of numbers, which the step would see as missing."""
        rejected: dict[int, str] = {}
        for name, own in names.find(list(self.numbers), chunk.table.column_names).items():
            cells = chunk.column(own)
            rows = np.flatnonzero(read_numbers(cells).unreadable)
            rejected |= {row: f"{name} is {shown(cells[row])}, which is no number" for row in rows.tolist()}
        return rejected

    def _batch(self, chunk: Chunk) -> pa.RecordBatch:
        found = names.find(list(self.kinds), chunk.table.column_names)
        cells = {}
        for name in self.kinds:
            # Rows to predict for have no target, which the step may touch all the same.
            if name in found:
                cells[name] = chunk.column(found[name])
            else:
                cells[name] = pa.nulls(len(chunk), pa.string())
            if name in self.numbers:
                cells[name] = _typed(cells[name], *self.numbers[name])
        return pa.record_batch(cells)

    def _table(self, result: Any) -> pa.Table:
        if isinstance(result, Mapping):
            return table_of(result, self.function)
        if hasattr(result, "__arrow_c_stream__"):
            return pa.table(result)
        raise UserError(
            f"data.transform={self.function} returned {type(result).__name__}.\n"
            "It must return an Arrow record batch or table, or a dict of columns."
        )


def _typed(column: pa.Array, dtype: str, decimal: str) -> pa.Array:
    if dtype == "int64":
        with suppress(pa.ArrowException):
            return column.cast(pa.int64())
    values = read_numbers(column).values(decimal)
    numbers = pa.array(values, mask=np.isnan(values))
    whole = np.array_equal(values, np.trunc(values).clip(-(2**53), 2**53), equal_nan=True)
    if dtype == "int64" and whole:
        return numbers.cast(pa.int64())
    return numbers
