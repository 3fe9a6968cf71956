"""Input on its way in: a piece is one worker's task, and it is read as chunks of bounded size."""

import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from orchestrator.data.read.tables import names
from orchestrator.data.read.tables.arrays import combined, scalar_text
from orchestrator.errors import UserError
from orchestrator.files import whole_file

MOST_FIELD_BYTES = 16_000_000
CHUNK_ROWS = 8192
CHUNK_BYTES = 16_000_000
PIECE_ROWS = 65_536
PIECE_BYTES = 32_000_000
_CELL_CHARACTERS = 10_000

Item = TypeVar("Item")


@dataclass(frozen=True)
class ReadOptions:
    """What a reader is told. A run stores it, and so keeps its reading in resume and in prediction.

    Attributes:
        wanted: Columns to expect, which helps to find the header.
        target_kind: Some formats and layouts are looked for only with their kind of target.
        keeps_structs: Leaves nested fields together, for a preparation step that takes them apart itself.
        guesses: The encodings that were guessed for the run's own files.
    """

    wanted: Sequence[str] = ()
    target: str | None = None
    columns: Sequence[str] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    sheet: str | None = None
    comment: str | None = None
    target_kind: str | None = None
    keeps_structs: bool = False
    guesses: Sequence[str] = ()


@dataclass
class Findings:
    """What the readers understood, for the user to check."""

    layouts: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)
    decisions: list[Any] = field(default_factory=list)  # what the files' names meant, for the fingerprint

    def leave_out(self, files: Sequence[str], why: str) -> None:
        if not files:
            return
        self.left_out += files
        named = ", ".join(files[:3])
        if len(files) > 3:
            named += f" and {len(files) - 3:,} more"
        self.remarks.append(f"Left out, as {why}: {named}.")


@dataclass(frozen=True)
class ImageFolders:
    """Where the images that a table names may lie: beside it in `folder`, or anywhere below `root`.

    Of two images with one name, that of the table's `split` is meant. `token` is new for each reading, so
    that a listing of `root` is never reused by a later one.
    """

    folder: str
    root: str
    split: str | None
    token: str = field(default_factory=lambda: uuid.uuid4().hex, compare=False)


@dataclass(frozen=True)
class Origin:
    """The file that some rows come from.

    Attributes:
        file: What messages call it.
        sparse: Whether rows may leave a column out, as in JSON Lines.
        spreadsheet: Whether it may be laid out for people to read. CSV counts as such.
        kinds: The kinds of columns that the file itself declares.
        class_names: The names that it declares for a column's numbered classes.
        target: The column that it has for labels.
        keeps_empty_rows: Whether a record of empty cells is a row, because each record needs a prediction.
    """

    file: str
    unit: str = "row"
    delimiter: str | None = None
    sparse: bool = False
    remark: str = ""
    spreadsheet: bool = False
    kinds: Mapping[str, str] = field(default_factory=dict, hash=False)
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict, hash=False)
    target: str | None = None
    images: ImageFolders | None = None
    keeps_empty_rows: bool = False

    def place(self, position: int | str) -> str:
        """Name a line or a row of the file. A position that is text, as an image's path, names itself."""
        if isinstance(position, str):
            return position
        return f"{self.file}, {self.unit} {position}"


@dataclass(frozen=True)
class BadRow:
    place: str
    reason: str
    content: str = ""

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}."


@dataclass(frozen=True)
class Chunk:
    """Rows with the line, row number or file name of each, and the rows that could not be read."""

    table: pa.Table
    origin: Origin
    positions: pa.Array
    rejected: Sequence[BadRow] = ()

    def __len__(self) -> int:
        return len(self.positions)

    def column(self, name: str) -> pa.Array:
        return combined(self.table[name])

    def place(self, row: int) -> str:
        return self.origin.place(self.positions[row].as_py())

    def row_texts(self, row: int) -> dict[str, str]:
        return {name: scalar_text(self.table[name][row]) for name in self.table.column_names}

    def bad_row(self, row: int, reason: str) -> BadRow:
        cells = {name: text[:_CELL_CHARACTERS] for name, text in self.row_texts(row).items()}
        return BadRow(self.place(row), reason, json.dumps(cells, ensure_ascii=False))

    def require_utf8(self) -> None:
        """Refuse broken text. Reading a Parquet file does not check it, as that takes a quarter longer."""
        for name, cells in zip(self.table.column_names, self.table.columns, strict=True):
            if not is_valid(cells):
                row = next((row for row in range(len(cells)) if not is_valid(cells.take([row]))), 0)
                raise UserError(
                    f"{self.place(row)}: {name} holds bytes that are not UTF-8.\n"
                    "Copy the file again, or write it with its text in UTF-8."
                )

    def where(self, keep: np.ndarray) -> "Chunk":
        if keep.all():
            return self
        return replace(self, table=self.table.filter(keep), positions=self.positions.filter(keep))

    def select(self, wanted: Sequence[str] | None) -> "Chunk":
        """Return these columns under these very names, or all of them for None."""
        if wanted is None:
            return self
        table = self.table
        if self.origin.sparse:
            found = names.find(wanted, table.column_names)
            for name in wanted:
                if name not in found:
                    table = table.append_column(name, pa.nulls(len(self)))
        found = names.require(wanted, table.column_names, self.origin.file)
        return replace(self, table=table.select(list(found.values())).rename_columns(list(found)))

    def slices(self) -> Iterator["Chunk"]:
        rejected = self.rejected
        for rows in row_slices(len(self), rows_within(CHUNK_ROWS, CHUNK_BYTES, len(self), self.table.nbytes)):
            yield Chunk(self.table[rows], self.origin, self.positions[rows], rejected)
            rejected = ()


def is_valid(cells: pa.Array) -> bool:
    try:
        cells.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


class Piece(Protocol):
    """Part of a file. It is small enough to send to a worker, and gives the same chunks each time."""

    @property
    def origin(self) -> Origin: ...

    def chunks(self) -> Iterator[Chunk]: ...


@dataclass(frozen=True)
class ParsedPiece:
    """Rows that a reader has just parsed from a stream. They are staged, and so do not pile up in memory."""

    chunk: Chunk

    @property
    def origin(self) -> Origin:
        return self.chunk.origin

    def chunks(self) -> Iterator[Chunk]:
        return self.chunk.slices()


@dataclass(frozen=True)
class CountedPiece:
    """Base of the pieces that know their size and are cheap to read again. Others are staged first."""

    origin: Origin
    rows: int
    columns: Sequence[str]
    rejected: Sequence[BadRow] = field(default=(), kw_only=True)

    def chunks(self, columns: Sequence[str] | None = None) -> Iterator[Chunk]:
        raise NotImplementedError


@dataclass(frozen=True)
class MemoryPiece(CountedPiece):
    chunk: Chunk

    def chunks(self, columns: Sequence[str] | None = None) -> Iterator[Chunk]:
        return self.chunk.select(columns).slices()


def memory_pieces(chunk: Chunk, most_rows: int = PIECE_ROWS) -> Iterator[MemoryPiece]:
    step = rows_within(most_rows, PIECE_BYTES, len(chunk), chunk.table.nbytes)
    rejected = chunk.rejected
    for rows in row_slices(len(chunk), step):
        part = chunk
        if len(chunk) > step:
            # `take` copies. A slice would bring the whole table along to a worker.
            table = chunk.table[rows]
            every_row = np.arange(len(table))
            part = Chunk(table.take(every_row), chunk.origin, chunk.positions[rows].take(every_row), rejected)
        yield MemoryPiece(chunk.origin, len(part), chunk.table.column_names, part, rejected=rejected)
        rejected = ()


def row_slices(rows: int, step: int) -> Iterator[slice]:
    """Cut rows into slices. No rows give one empty slice, which carries the columns and the bad rows."""
    for start in range(0, max(rows, 1), step):
        yield slice(start, start + step)


def numbered(table: pa.Table, origin: Origin, first: int = 1) -> Chunk:
    return Chunk(table, origin, pa.array(np.arange(first, first + len(table))))


def batched(
    items: Iterable[Item], size: Callable[[Item], float], enough: float = CHUNK_BYTES
) -> Iterator[list[Item]]:
    """Yield lists of items that each fill a chunk, by their number or once their sizes add up to `enough`."""
    batch = []
    total = 0.0
    for item in items:
        batch.append(item)
        total += size(item)
        if len(batch) == CHUNK_ROWS or total >= enough:
            yield batch
            batch = []
            total = 0.0
    if batch:
        yield batch


def rows_within(most_rows: int, most_bytes: int, rows: int, size: int) -> int:
    return max(1, min(most_rows, most_bytes * rows // max(size, 1)))


@dataclass(frozen=True)
class StagedPiece(CountedPiece):
    """Parsed rows, kept as Arrow streams in one file so that later passes need not parse them again."""

    path: Path
    starts: Sequence[int]

    def chunks(self, columns: Sequence[str] | None = None) -> Iterator[Chunk]:
        with pa.memory_map(str(self.path)) as file:
            for start in self.starts:
                file.seek(start)
                table = pa.ipc.open_stream(file).read_all()
                chunk = Chunk(table.remove_column(0), self.origin, table.column(0).combine_chunks())
                yield from chunk.select(columns).slices()


def stage(chunks: Iterable[Chunk], origin: Origin, path: Path) -> StagedPiece:
    """Write the chunks to `path`, unless an earlier build did. A receipt at the file's end describes them."""
    if not path.exists():
        with whole_file(path) as unfinished:
            _write_staged(chunks, unfinished)
    with path.open("rb") as staged:
        staged.seek(-8, os.SEEK_END)
        staged.seek(int.from_bytes(staged.read()))
        receipt = json.loads(staged.read()[:-8])
    rejected = [BadRow(**row) for row in receipt["rejected"]]
    columns = list(receipt["columns"])
    return StagedPiece(origin, receipt["rows"], columns, path, receipt["starts"], rejected=rejected)


def _write_staged(chunks: Iterable[Chunk], path: Path) -> None:
    receipt: dict[str, Any] = {"rows": 0, "columns": {}, "starts": [], "rejected": []}
    with pa.OSFile(str(path), "wb") as file:
        for chunk in chunks:
            receipt["rows"] += len(chunk)
            receipt["columns"] |= dict.fromkeys(chunk.table.column_names)
            receipt["starts"].append(file.tell())
            receipt["rejected"] += map(asdict, chunk.rejected)
            table = chunk.table.add_column(0, "", [chunk.positions])
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
        file.write(json.dumps(receipt).encode() + file.tell().to_bytes(8))
    with path.open("ab") as written:  # pyarrow 23 does not give an OSFile's descriptor
        os.fsync(written.fileno())
