"""LibSVM and SVMlight: a label and then `index:value` pairs, which become the vector `features`."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.read.formats.data_file import DataFile, Part, TextPiece
from orchestrator.data.read.tables.arrays import LABEL
from orchestrator.data.read.tables.names import MOST_COLUMNS
from orchestrator.data.read.tables.pieces import (
    CHUNK_BYTES,
    CHUNK_ROWS,
    BadRow,
    Chunk,
    row_slices,
    rows_within,
)
from orchestrator.errors import UserError

FEATURES = "features"
_NUMBER = rb"[+-]?[\d.]+(?:[eE][+-]?\d+)?"
_ROW = re.compile(rb"%s(?:[ \t]+(?:qid|\d+):%s)*+" % (_NUMBER, _NUMBER))


class SvmPiece(TextPiece):
    def chunks(self) -> Iterator[Chunk]:
        rows = _rows(self.data.split(b"\n"), self.first_line)
        rejected = []
        try:
            features, labels = _parsed(rows.values())
        except (ValueError, OverflowError):
            rejected = list(self._remove_bad_rows(rows))
            features, labels = _parsed(rows.values())
        width = features.shape[1]
        if width > MOST_COLUMNS + 1:
            raise UserError(
                f"{self.origin.file} has {width - 1:,} features, and the limit is {MOST_COLUMNS:,}.\n"
                "Keep fewer of them, in a data.source function."
            )
        positions = pa.array(list(rows), pa.int64())
        for part in row_slices(len(rows), rows_within(CHUNK_ROWS, CHUNK_BYTES, 1, 8 * width)):
            vectors = pa.FixedSizeListArray.from_arrays(pa.array(features[part].toarray().ravel()), width)
            table = pa.table({FEATURES: vectors, LABEL: labels[part]})
            yield Chunk(table, self.origin, positions[part], rejected)
            rejected = []

    def _remove_bad_rows(self, rows: dict[int, bytes]) -> Iterator[BadRow]:
        for number, row in list(rows.items()):
            try:
                _parsed([row])
            except (ValueError, OverflowError) as error:
                del rows[number]
                reason = f"it is no LibSVM row ({str(error).rstrip('.')})"
                yield BadRow(self.origin.place(number), reason, row.decode(errors="replace"))


def recognises(file: DataFile) -> bool:
    head = file.head
    if len(head) >= 1000:  # it may end within a pair
        head = head.rpartition(b" ")[0] or head
    lines = list(_rows(head.split(b"\n", 200)[:200], 1).values())[:5]
    rows = list(filter(_ROW.fullmatch, lines))
    return not file.options.columns and rows[:1] == lines[:1] and any(b":" in row for row in rows)


def read(file: DataFile) -> Iterator[Part]:
    yield None, file.line_pieces(SvmPiece, kinds={FEATURES: "sparse vector"}, target=LABEL)


def _rows(lines: list[bytes], first_line: int) -> dict[int, bytes]:
    """Return the lines that hold more than a comment, without it and by their numbers."""
    rows = (line.partition(b"#")[0].strip() for line in lines)
    return {number: row for number, row in enumerate(rows, first_line) if row}


def _parsed(rows: Iterable[bytes]) -> tuple[Any, np.ndarray]:
    from sklearn.datasets import load_svmlight_file

    # Files count from 0 or from 1, and a block cannot tell which. Read from 0, each index keeps its place.
    return load_svmlight_file(io.BytesIO(b"\n".join(rows)), zero_based=True)
