"""LibSVM and SVMlight: a label and then `index:value` pairs, which become the vector `features`."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.read.formats.data_file import DataFile, Part
from orchestrator.data.read.tables.arrays import LABEL
from orchestrator.data.read.tables.names import MOST_COLUMNS
from orchestrator.data.read.tables.pieces import (
    CHUNK_BYTES,
    CHUNK_ROWS,
    BadRow,
    Chunk,
    Origin,
    Piece,
    rows_within,
)
from orchestrator.errors import UserError

FEATURES = "features"
_NUMBER = rb"[+-]?[\d.]+(?:[eE][+-]?\d+)?"
_ROW = re.compile(rb"%s(?:[ \t]+(?:qid|\d+):%s)*+" % (_NUMBER, _NUMBER))


@dataclass(frozen=True)
class SvmPiece:
    origin: Origin
    data: bytes
    first_line: int

    def chunks(self, columns: Sequence[str] | None = None) -> Iterator[Chunk]:
        lines = enumerate(self.data.split(b"\n"), self.first_line)
        rows = {number: row for number, line in lines if (row := line.partition(b"#")[0].strip())}
        rejected = []
        try:
            features, labels = _parsed(rows.values())
        except (ValueError, OverflowError):
            for number, row in list(rows.items()):
                try:
                    _parsed([row])
                except (ValueError, OverflowError) as error:
                    reason = f"it is no LibSVM row ({str(error).rstrip('.')})"
                    rejected.append(
                        BadRow(self.origin.place(number), reason, rows.pop(number).decode(errors="replace"))
                    )
            features, labels = _parsed(rows.values())
        width, positions = features.shape[1], pa.array(list(rows), pa.int64())
        if width > MOST_COLUMNS + 1:
            raise UserError(
                f"{self.origin.file} has {width - 1:,} features, and the limit is {MOST_COLUMNS:,}.\n"
                "Keep fewer of them, in a data.source function."
            )
        step = rows_within(CHUNK_ROWS, CHUNK_BYTES, 1, 8 * width)
        for start in range(0, max(len(rows), 1), step):
            part = slice(start, start + step)
            vectors = pa.FixedSizeListArray.from_arrays(pa.array(features[part].toarray().ravel()), width)
            table = pa.table({FEATURES: vectors, LABEL: labels[part]})
            yield Chunk(table, self.origin, positions[part], () if start else rejected).select(columns)


def recognises(file: DataFile) -> bool:
    # A long head may end within a pair.
    head = file.head if len(file.head) < 1000 else file.head.rpartition(b" ")[0] or file.head
    lines = [row for line in head.split(b"\n", 200)[:200] if (row := line.partition(b"#")[0].strip())][:5]
    rows = [line for line in lines if _ROW.fullmatch(line)]
    return not file.options.columns and rows[:1] == lines[:1] and any(b":" in row for row in rows)


def read(file: DataFile) -> Iterator[Part]:
    yield None, _pieces(file)


def _pieces(file: DataFile) -> Iterator[Piece]:
    line, origin = 1, file.origin("line", kinds={FEATURES: "sparse vector"}, target=LABEL)
    for block in file.blocks():
        yield SvmPiece(origin, block, line)
        line += block.count(b"\n")


def _parsed(rows: Iterable[bytes]) -> tuple[Any, np.ndarray]:
    from sklearn.datasets import load_svmlight_file

    # Files count from 0 or from 1, and a block cannot tell which. Read from 0, each index keeps its place.
    return load_svmlight_file(io.BytesIO(b"\n".join(rows)), zero_based=True)
