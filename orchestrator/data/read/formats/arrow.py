"""Arrow IPC: files, also known as Feather, and streams, as Hugging Face's `save_to_disk` writes them."""

from collections.abc import Iterator

import pyarrow as pa

from orchestrator.data.read.formats.data_file import DataFile, Part, refusing_damage
from orchestrator.data.read.tables.arrays import combined
from orchestrator.data.read.tables.pieces import (
    CHUNK_BYTES,
    PIECE_ROWS,
    ParsedPiece,
    Piece,
    batched,
    memory_pieces,
    numbered,
)
from orchestrator.data.read.tables.typed import class_names_of, flat_table

_STREAM_START = b"\xff\xff\xff\xff"


def recognises(file: DataFile) -> bool:
    return file.start.startswith((b"ARROW1", _STREAM_START))


def read(file: DataFile) -> Iterator[Part]:
    yield None, _pieces(file)


def _pieces(file: DataFile) -> Iterator[Piece]:
    is_stream = file.start.startswith(_STREAM_START)
    open_reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file
    with refusing_damage(f"{file.name} is a damaged Arrow file", "Copy or write it again."):
        reader = open_reader(pa.memory_map(str(file.plain_path())))
        class_names = class_names_of(reader.schema) or file.declared.get("class_names", {})
        origin = file.origin(class_names=class_names)
        if not is_stream:
            table = flat_table(_checked(reader.read_all()), file.options, file.name)
            yield from memory_pieces(numbered(table, origin))
            return
        row = 1
        # A stream's own batches are small: Hugging Face writes 1,000 rows at a time.
        for batches in batched(map(_checked, reader), _size):
            columns = list(map(combined, pa.Table.from_batches(batches).columns))
            table = flat_table(pa.table(columns, reader.schema.names), file.options, file.name)
            yield ParsedPiece(numbered(table, origin, row))
            row += len(table)


def _checked(rows: pa.Table | pa.RecordBatch) -> pa.Table | pa.RecordBatch:
    """Validate rows. The format has no checksums, and Arrow follows a damaged offset out of its buffer."""
    rows.validate(full=True)
    return rows


def _size(batch: pa.RecordBatch) -> int:
    """Return the bytes that a batch counts for. Rows count too, so that narrow ones fill a piece."""
    return max(batch.nbytes, len(batch) * CHUNK_BYTES // PIECE_ROWS)
