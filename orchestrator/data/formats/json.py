"""JSON Lines, and a JSON array of objects."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.json

from orchestrator.data.formats.data_file import DataFile, Part, is_utf8
from orchestrator.data.tables.arrays import by_column, cells_to_arrow
from orchestrator.data.tables.names import header_names
from orchestrator.data.tables.pieces import BadRow, Chunk, Origin, Piece, memory_pieces, numbered
from orchestrator.errors import UserError


@dataclass(frozen=True)
class JsonPiece:
    origin: Origin
    data: bytes
    first_line: int

    def chunks(self, columns: Sequence[str] | None = None) -> Iterator[Chunk]:
        yield (self._read_at_once() or self._read_by_line()).select(columns)

    def _read_at_once(self) -> Chunk | None:
        """None where Arrow cannot say which line is at fault, or a column holds values of two types."""
        if not is_utf8(self.data):
            return None
        reading = pa.json.ReadOptions(use_threads=False, block_size=len(self.data) + 1)
        try:
            table = pa.json.read_json(pa.BufferReader(self.data), reading)
            # Arrow takes text that looks like a date for one, and the spelling would be lost.
            dates = [(field.name, pa.string()) for field in table.schema if pa.types.is_timestamp(field.type)]
            if dates:
                parsing = pa.json.ParseOptions(explicit_schema=pa.schema(dates))
                respelled = pa.json.read_json(pa.BufferReader(self.data), reading, parsing)
                table = respelled.select(table.column_names)
        except pa.ArrowException:
            return None
        if len(table) != self.data.count(b"\n"):
            return None
        return numbered(_flat(table, self.origin.file), self.origin, self.first_line)

    def _read_by_line(self) -> Chunk:
        records, lines, rejected = [], [], []
        for line, data in enumerate(self.data.split(b"\n"), self.first_line):
            if not data.strip():
                continue
            try:
                records.append(_record(json.loads(data.decode())))
                lines.append(line)
            except (ValueError, RecursionError) as error:
                reason = f"it is not a JSON object ({getattr(error, 'msg', error)})"
                rejected.append(BadRow(self.origin.place(line), reason, data.decode(errors="replace")))
        return Chunk(_table(records, self.origin.file), self.origin, pa.array(lines, pa.int64()), rejected)


def recognises(file: DataFile) -> bool:
    return re.match(rb'\s*(\{\s*["}]|\[\s*\{)', file.head) is not None


def read(file: DataFile) -> Iterator[Part]:
    is_array = re.match(rb"\s*\[", file.head)
    yield None, (_array_pieces if is_array else _line_pieces)(file.blocks(), file.name)


def _line_pieces(blocks: Iterable[bytes], file: str) -> Iterator[Piece]:
    line = 1
    for block in blocks:
        yield JsonPiece(Origin(file, "line", sparse=True), block, line)
        line += block.count(b"\n")


def _array_pieces(blocks: Iterable[bytes], file: str) -> Iterator[Piece]:
    try:
        records = [_record(item) for item in json.loads(b"".join(blocks))]
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{file} is not a JSON array of objects: {error}.\nMend it, or save it as JSON Lines."
        ) from None
    yield from memory_pieces(numbered(_table(records, file), Origin(file, "item", sparse=True)))


def _record(item: Any) -> dict[str, Any]:
    if not isinstance(item, dict):
        raise ValueError(f"found {type(item).__name__}")
    # Half of a surrogate pair is valid JSON, and no valid text: this raises a ValueError for it.
    json.dumps(item, ensure_ascii=False).encode()
    flat: dict[str, Any] = {}
    for name, value in item.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{inner}": cell for inner, cell in _record(value).items()}
        else:
            flat[name] = value
    return flat


def _table(records: Sequence[dict[str, Any]], file: str) -> pa.Table:
    columns = by_column(records)
    return pa.table(list(map(cells_to_arrow, columns.values())), header_names(list(columns), file))


def _flat(table: pa.Table, file: str) -> pa.Table:
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table.rename_columns(header_names(table.column_names, file))
