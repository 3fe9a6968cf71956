"""Parquet. Its row groups are read in place, column by column."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.data import names
from orchestrator.data.pieces import (
    CHUNK_BYTES,
    CHUNK_ROWS,
    PIECE_BYTES,
    PIECE_ROWS,
    Chunk,
    Counted,
    Origin,
    numbered,
    rows_within,
)
from orchestrator.errors import UserError


@dataclass(frozen=True)
class ParquetPiece(Counted):
    """`partition` holds the columns that folder names such as `year=2024` give."""

    path: Path
    groups: Sequence[int]
    first_row: int
    size: int
    partition: dict[str, str]

    def chunks(self, columns: Sequence[str] | None = None) -> Iterator[Chunk]:
        with _open(self.path, self.origin.file) as file:
            stored = dict(zip(self.columns, file.schema_arrow.names, strict=False))
            needed = self.columns
            if columns is not None:
                needed = list(dict.fromkeys(names.require(columns, self.columns, self.origin.file).values()))
            read = [name for name in needed if name in stored]
            step, row = rows_within(CHUNK_ROWS, CHUNK_BYTES, self.rows, self.size), self.first_row
            for batch in file.iter_batches(
                step, self.groups, [stored[name] for name in read], use_threads=False
            ):
                cells = {name: batch[stored[name]] for name in read}
                cells |= {name: pa.repeat(value, len(batch)) for name, value in self.partition.items()}
                yield numbered(pa.table(cells), self.origin, row).select(columns)
                row += len(batch)


def pieces(path: Path, file: str, partition: dict[str, str]) -> Iterator[ParquetPiece]:
    with _open(path, file) as parquet:
        metadata, columns = parquet.metadata, names.header_names(parquet.schema_arrow.names, file)
    partition = {name: value for name, value in partition.items() if name not in columns}
    groups, rows, size, first_row = [], 0, 0, 1
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        groups.append(index)
        rows, size = rows + group.num_rows, size + group.total_byte_size
        if rows >= PIECE_ROWS or size >= PIECE_BYTES or index == metadata.num_row_groups - 1:
            yield ParquetPiece(
                Origin(file), rows, [*columns, *partition], path, groups, first_row, size, partition
            )
            groups, rows, size, first_row = [], 0, 0, first_row + rows


@contextmanager
def _open(path: Path, file: str) -> Iterator[pq.ParquetFile]:
    try:
        # Buffered, so that a row group of any size is read a page at a time.
        with pq.ParquetFile(
            path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        ) as parquet:
            yield parquet
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{file} is a damaged Parquet file ({error}).\nCopy or write it again.") from None
