"""Parquet. Its row groups are read in place, column by column."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.data.read.formats.data_file import DataFile, Part, refusing_damage
from orchestrator.data.read.tables import names
from orchestrator.data.read.tables.pieces import (
    CHUNK_BYTES,
    CHUNK_ROWS,
    PIECE_BYTES,
    PIECE_ROWS,
    Chunk,
    CountedPiece,
    numbered,
    rows_within,
)
from orchestrator.data.read.tables.typed import (
    cells_at,
    class_names_of,
    flat_columns,
)

_FIRST_BATCH_ROWS = 64


@dataclass(frozen=True)
class ParquetPiece(CountedPiece):
    """Some row groups of a file.

    Attributes:
        fields: The path of field names to each stored column.
        partition: The columns that folder names such as `year=2024` give.
    """

    path: Path
    fields: dict[str, tuple[str, ...]]
    groups: Sequence[int]
    first_row: int
    partition: dict[str, str]

    def chunks(self, columns: Sequence[str] | None = None) -> Iterator[Chunk]:
        with _open(self.path, self.origin.file) as file:
            needed = self.columns
            if columns is not None:
                needed = list(dict.fromkeys(names.require(columns, self.columns, self.origin.file).values()))
            own = [name for name in needed if name in self.fields]
            row = self.first_row
            wanted = list(dict.fromkeys(self.fields[name][0] for name in own))
            for batch in file.iter_batches(_FIRST_BATCH_ROWS, self.groups, wanted, use_threads=False):
                # The file's own sizes say little: a long text that repeats is stored once.
                file.reader.set_batch_size(rows_within(CHUNK_ROWS, CHUNK_BYTES, len(batch), batch.nbytes))
                cells = {name: cells_at(batch, self.fields[name], self.origin.file) for name in own}
                cells |= {name: pa.repeat(value, len(batch)) for name, value in self.partition.items()}
                yield from numbered(pa.table(cells), self.origin, row).select(columns).slices()
                row += len(batch)
            if own and row != self.first_row + self.rows:
                raise ValueError("it holds another number of rows than it states")


def recognises(file: DataFile) -> bool:
    return file.start.startswith(b"PAR1")


def read(file: DataFile) -> Iterator[Part]:
    yield None, _pieces(file)


def _pieces(file: DataFile) -> Iterator[ParquetPiece]:
    path = file.plain_path()
    with _open(path, file.name) as parquet:
        metadata = parquet.metadata
        schema = parquet.schema_arrow
        paths = flat_columns(schema, file.options)
        row_groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        stated = [group.num_rows for group in row_groups]
        if min(stated, default=0) < 0 or sum(stated) != metadata.num_rows:
            raise ValueError("its counts of rows do not add up")
    fields = dict(zip(names.header_names(list(map(".".join, paths)), file.name), paths, strict=True))
    partition = {name: value for name, value in file.partition.items() if name not in fields}
    origin = file.origin(class_names=class_names_of(schema))
    columns = [*fields, *partition]
    groups = []
    rows = size = 0
    first_row = 1
    for index, group in enumerate(row_groups):
        groups.append(index)
        rows += group.num_rows
        size += group.total_byte_size
        if rows >= PIECE_ROWS or size >= PIECE_BYTES or index == len(row_groups) - 1:
            yield ParquetPiece(origin, rows, columns, path, fields, groups, first_row, partition)
            first_row += rows
            groups = []
            rows = size = 0


@contextmanager
def _open(path: Path, file: str) -> Iterator[pq.ParquetFile]:
    with (
        refusing_damage(f"{file} is a damaged Parquet file", "Copy or write it again."),
        # Buffered, so that a row group of any size is read a page at a time.
        pq.ParquetFile(
            path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        ) as parquet,
    ):
        yield parquet
