"""Arrow IPC: files, also known as Feather, and streams, as Hugging Face's `save_to_disk` writes them."""

from collections.abc import Iterable, Iterator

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
from orchestrator.data.read.tables.typed import class_names_in, flat_table

_STREAM_START = b"\xff\xff\xff\xff"


def recognises(file: DataFile) -> bool:
    return file.start.startswith((b"ARROW1", _STREAM_START))


def read(file: DataFile) -> Iterator[Part]:
    yield None, _pieces(file)


def _pieces(file: DataFile) -> Iterator[Piece]:
    is_stream = file.start.startswith(_STREAM_START)
    with refusing_damage(f"{file.name} is a damaged Arrow file", "Copy or write it again."):
        reader = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(
            pa.memory_map(str(file.plain_path()))
        )
        described = class_names_in((reader.schema.metadata or {}).get(b"huggingface"))
        origin = file.origin(class_names=described or file.declared.get("class_names", {}))
        if not is_stream:
            table = flat_table(_checked(reader.read_all()), file.options, file.name)
            yield from memory_pieces(numbered(table, origin))
            return
        row = 1
        for batches in _filling_pieces(map(_checked, reader)):
            columns = list(map(combined, pa.Table.from_batches(batches).columns))
            table = flat_table(pa.table(columns, reader.schema.names), file.options, file.name)
            yield ParsedPiece(numbered(table, origin, row))
            row += len(table)


def _checked(rows: pa.Table | pa.RecordBatch) -> pa.Table | pa.RecordBatch:
    """The format has no checksums, and Arrow follows a damaged offset out of its buffer."""
    rows.validate(full=True)
    return rows


def _filling_pieces(batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    """A stream's own batches are small: Hugging Face writes 1,000 rows at a time."""
    return batched(batches, lambda batch: max(batch.nbytes, len(batch) * CHUNK_BYTES // PIECE_ROWS))
