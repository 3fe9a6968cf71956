"""A file as a format sees it: decompressed, and for text as blocks of whole UTF-8 lines."""

import bz2
import errno
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import pyarrow as pa

from orchestrator.data.read.formats.encodings import as_utf8
from orchestrator.data.read.tables.names import tidy
from orchestrator.data.read.tables.pieces import (
    MOST_FIELD_BYTES,
    Chunk,
    Findings,
    Origin,
    Piece,
    ReadOptions,
    is_valid,
    memory_pieces,
    numbered,
)
from orchestrator.errors import OrchestratorError, UserError, is_disk_full

BLOCK_BYTES = 8_000_000
_HEAD_BYTES = 65_536
LFS_POINTER = b"version https://git-lfs"

_COMPRESSIONS: dict[bytes, Callable[[Path], BufferedIOBase]] = {
    b"\x1f\x8b": gzip.GzipFile,
    **{b"BZh%d1AY" % level: bz2.BZ2File for level in range(1, 10)},
    b"\xfd7zXZ": lzma.LZMAFile,
    b"\x28\xb5\x2f\xfd": lambda path: io.BufferedReader(pa.input_stream(str(path), "zstd")),
    b"\x04\x22\x4d\x18": lambda path: io.BufferedReader(pa.input_stream(str(path), "lz4")),
}

_IMAGE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0", re.DOTALL)

Part = tuple[str | None, Iterable[Piece]]
"""Pieces in the order of their rows, and their split where the file itself names it."""


@dataclass(frozen=True)
class TextPiece:
    """Base of the pieces that hold whole lines of a text file, and parse them when they are read."""

    origin: Origin
    data: bytes
    first_line: int

    @cached_property
    def has_broken_bytes(self) -> bool:
        return not is_valid(pa.array([self.data], pa.large_binary()).view(pa.large_string()))

    def chunks(self) -> Iterator[Chunk]:
        raise NotImplementedError


@dataclass(frozen=True)
class DataFile:
    """A file that is about to be read.

    Attributes:
        name: What messages call it.
        partition: The columns that folder names such as `year=2024` give.
        declared: What the layout knows about the file, as fields of `Origin`.
    """

    path: Path
    name: str
    options: ReadOptions = field(default_factory=ReadOptions)
    scratch: Path | None = None
    partition: dict[str, str] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)
    declared: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def start(self) -> bytes:
        """The first bytes, by which a binary format is recognised."""
        with open_plain(self.path, self.name) as stream:
            start = stream.read(512)
        if start.startswith(LFS_POINTER):
            raise UserError(
                f"{self.name} is a Git LFS pointer, and not the file that it stands for.\n"
                "Run git lfs pull in its repository, or download the file itself."
            )
        return start

    @cached_property
    def head(self) -> bytes:
        """The start of the text in UTF-8, by which a text format is recognised."""
        return _line_feeds(next(self._decoded(_HEAD_BYTES, Findings()), b""))

    def blocks(self) -> Iterator[bytes]:
        """Yield the text as whole UTF-8 lines that end in a line feed."""
        rest = b""
        line = 1
        for data in self.text():
            data = rest + data
            # A carriage return at the very end may be half of a Windows line end.
            cut = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
            block = _line_feeds(data[:cut])
            rest = data[cut:]
            if max(block.find(b"\n"), len(rest)) > MOST_FIELD_BYTES:
                raise UserError(
                    f"{self.name}, line {line}: the line is longer than the limit of {MOST_FIELD_BYTES:,} "
                    "bytes.\nCheck that this is a table with one row a line, or save it as Parquet."
                )
            if block:
                line += block.count(b"\n")
                yield block
        # Old Windows programs end a file with Ctrl-Z.
        if rest := rest.rstrip(b"\x1a\r"):
            yield _line_feeds(rest) + b"\n"

    def line_pieces(self, piece_type: type[TextPiece], **own: Any) -> Iterator[TextPiece]:
        """Yield a piece for each block, in a format with one row a line. `own` go to `origin`."""
        origin = self.origin("line", **own)
        line = 1
        for block in self.blocks():
            yield piece_type(origin, block, line)
            line += block.count(b"\n")

    def text(self) -> Iterator[bytes]:
        """Yield the text in UTF-8, cut anywhere."""
        return self._decoded(BLOCK_BYTES, self.findings)

    def origin(self, unit: str = "row", **own: Any) -> Origin:
        """Return the file's `Origin`, with the fields that the format knows as `own`."""
        kinds = own.pop("kinds", {}) | self.declared.get("kinds", {})
        return Origin(self.name, unit, **{**self.declared, **own, "kinds": kinds})

    def zip_members(self) -> list[str]:
        """Return the names in a zip file, and none for any other file."""
        if self.start.startswith(b"PK\x03\x04"):
            with (
                suppress(zipfile.BadZipFile, NotImplementedError, ValueError),
                zipfile.ZipFile(self.path) as archive,
            ):
                return archive.namelist()
        return []

    def plain_path(self) -> Path:
        """Return the path, or a decompressed copy's, for a format that is not read from start to end."""
        if not _decompressor(self.path):
            return self.path
        with (
            open_plain(self.path, self.name) as stream,
            tempfile.NamedTemporaryFile(dir=self.scratch, delete=False) as plain,
        ):
            shutil.copyfileobj(stream, plain)
        return Path(plain.name)

    def part(self, table: pa.Table, split: str | None = None) -> Part:
        """Return the part for a table that was read whole."""
        return split, memory_pieces(numbered(table, self.origin()))

    def _decoded(self, block_bytes: int, findings: Findings) -> Iterator[bytes]:
        with open_plain(self.path, self.name) as stream:
            blocks = iter(lambda: stream.read(block_bytes), b"")
            yield from as_utf8(blocks, self.name, self.options, findings)


def is_image(start: bytes) -> bool:
    return _IMAGE.match(start) is not None


def _decompressor(path: Path) -> Callable[[Path], BufferedIOBase] | None:
    with path.open("rb") as file:
        start = file.read(8)
    for magic, opener in _COMPRESSIONS.items():
        if start.startswith(magic):
            return opener
    return None


@contextmanager
def open_plain(path: Path, file: str) -> Iterator[BufferedIOBase]:
    """Open the file, and decompress it if need be."""
    opener = _decompressor(path)
    try:
        with opener(path) if opener else path.open("rb") as stream:
            yield stream
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        # gzip and bzip2 report damage as an OSError, but with no number of the system's.
        if getattr(error, "errno", None):
            raise
        raise UserError(f"{file} is damaged or cut short ({error}).\nCopy or download it again.") from None


@contextmanager
def refusing_damage(verdict: str, fix: str) -> Iterator[None]:
    """Turn a library's error into a `UserError`. Readers raise any type for a file they did not expect."""
    try:
        yield
    except (OrchestratorError, PermissionError, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        if is_disk_full(error) or getattr(error, "errno", None) == errno.EROFS:
            raise
        cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        if isinstance(error, MemoryError):
            cause = "it would not fit in memory"
        raise UserError(f"{verdict} ({tidy(cause[:300])}).\n{fix}") from None


def _line_feeds(block: bytes) -> bytes:
    if b"\r" not in block:
        return block
    return block.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
