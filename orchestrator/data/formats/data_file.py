"""A file as a format sees it: decompressed, and for text as blocks of whole UTF-8 lines."""

import bz2
import codecs
import gzip
import itertools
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

import pyarrow as pa

from orchestrator.data.tables.pieces import (
    MOST_FIELD_BYTES,
    Origin,
    Piece,
    ReadOptions,
    memory_pieces,
    numbered,
)
from orchestrator.errors import UserError

BLOCK_BYTES = 8_000_000

_COMPRESSIONS: dict[bytes, Callable[[Path], BufferedIOBase]] = {
    b"\x1f\x8b": gzip.GzipFile,
    **{b"BZh%d1AY" % level: bz2.BZ2File for level in range(1, 10)},
    b"\xfd7zXZ": lzma.LZMAFile,
}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Marks bytes that the encoding does not allow. UTF-8 never holds the mark, so the line is found later.
codecs.register_error("orchestrator.mark", lambda error: ("\udcff", error.end))

_IMAGE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0", re.DOTALL)

Part = tuple[str | None, Iterable[Piece]]
"""Pieces in the order of their rows, and their split where the file itself names it."""


@dataclass(frozen=True)
class DataFile:
    """`name` is for messages. `partition` holds the columns that folder names such as `year=2024` give."""

    path: Path
    name: str
    options: ReadOptions = field(default_factory=ReadOptions)
    scratch: Path | None = None
    partition: dict[str, str] = field(default_factory=dict)

    @cached_property
    def start(self) -> bytes:
        """The first bytes, by which a binary format is recognised."""
        with open_plain(self.path, self.name) as stream:
            return stream.read(512)

    @cached_property
    def head(self) -> bytes:
        """The first block of text, by which a text format is recognised."""
        return next(self._rest, b"")

    def blocks(self) -> Iterator[bytes]:
        """The text, as whole UTF-8 lines that end in a line feed. It can be read once."""
        return itertools.chain([self.head], self._rest)

    def zip_members(self) -> list[str]:
        """Empty, unless this is a zip file."""
        if self.start.startswith(b"PK\x03\x04"):
            with suppress(zipfile.BadZipFile), zipfile.ZipFile(self.path) as archive:
                return archive.namelist()
        return []

    def plain_path(self) -> Path:
        """The file, or a decompressed copy, for a format that is not read from start to end."""
        if not _decompressor(self.path):
            return self.path
        with (
            open_plain(self.path, self.name) as stream,
            tempfile.NamedTemporaryFile(dir=self.scratch, delete=False) as plain,
        ):
            shutil.copyfileobj(stream, plain)
        return Path(plain.name)

    def part(self, table: pa.Table, split: str | None = None) -> Part:
        """For a format that is read whole."""
        return split, memory_pieces(numbered(table, Origin(self.name)))

    @cached_property
    def _rest(self) -> Iterator[bytes]:
        return _blocks(self.path, self.name, self.options.encoding)


def is_image(start: bytes) -> bool:
    return _IMAGE.match(start) is not None


def _decompressor(path: Path) -> Callable[[Path], BufferedIOBase] | None:
    with path.open("rb") as file:
        start = file.read(8)
    return next((opener for magic, opener in _COMPRESSIONS.items() if start.startswith(magic)), None)


@contextmanager
def open_plain(path: Path, file: str) -> Iterator[BufferedIOBase]:
    """The file's bytes, decompressed if need be."""
    opener = _decompressor(path)
    try:
        with opener(path) if opener else path.open("rb") as stream:
            yield stream
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        # gzip and bzip2 report damage as an OSError, but with no number of the system's.
        if getattr(error, "errno", None):
            raise
        raise UserError(f"{file} is damaged or cut short ({error}).\nCopy or download it again.") from None


def _blocks(path: Path, file: str, encoding: str | None) -> Iterator[bytes]:
    rest, line = b"", 1
    for data in _as_utf8(path, file, encoding):
        data = rest + data
        # A carriage return at the very end may be half of a Windows line end.
        cut = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        block, rest = _line_feeds(data[:cut]), data[cut:]
        if max(block.find(b"\n"), len(rest)) > MOST_FIELD_BYTES:
            raise UserError(
                f"{file}, line {line}: the line is longer than the limit of {MOST_FIELD_BYTES:,} bytes.\n"
                "Check that this is a table with one row a line, or save it as Parquet."
            )
        if block:
            line += block.count(b"\n")
            yield block
    # Old Windows programs end a file with Ctrl-Z.
    if rest := rest.rstrip(b"\x1a\r"):
        yield _line_feeds(rest) + b"\n"


def is_utf8(data: bytes) -> bool:
    try:
        pa.array([data], pa.large_binary()).cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True


def _line_feeds(block: bytes) -> bytes:
    if b"\r" not in block:
        return block
    return block.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _as_utf8(path: Path, file: str, given: str | None) -> Iterator[bytes]:
    with open_plain(path, file) as stream:
        data = stream.read(BLOCK_BYTES)
        encoding = _evident_encoding(data, file, given)
        data = data.removeprefix(codecs.BOM_UTF8)
        # Until the first byte beyond ASCII, the common encodings cannot be told apart, and need not be.
        while encoding is None and data and data.isascii():
            yield data
            data = stream.read(BLOCK_BYTES)
        if encoding is None:
            data += stream.read(4096)
            encoding = _guess_encoding(data, file, given)
        decoder = codecs.getincrementaldecoder(encoding)("orchestrator.mark")
        while data:
            following = stream.read(BLOCK_BYTES)
            if encoding != "utf-8":
                try:
                    data = decoder.decode(data, not following).encode(errors="surrogateescape")
                except UnicodeError as error:
                    raise UserError(
                        f"{file} cannot be read as {encoding} ({error}).\n"
                        "Correct data.encoding, or save the file as UTF-8."
                    ) from None
            yield data
            data = following


def _evident_encoding(start: bytes, file: str, given: str | None) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    head = start[:4096]
    if head.count(0) <= len(head) // 50:
        return None
    for encoding in ("utf-16-le", "utf-16-be"):
        text = head.decode(encoding, "replace")
        if re.search("[\n\r]", text) and not re.search("[\0-\x08\ufffd]", text[:-1]):
            return encoding
    if given:
        return given
    raise UserError(
        f"{file} is not in a format that can be read: it is neither text nor Parquet, xlsx, .npz, IDX, "
        "an image or an archive of those.\nSave it in one of these, or read it in a data.source function."
    )


def _guess_encoding(data: bytes, file: str, given: str | None) -> str:
    first = re.search(rb"[\x80-\xff]", data)
    start = data.rfind(b"\n", 0, first.start()) + 1 if first else 0
    sample = data[start : start + 1_000_000]

    def decoded(encoding: str) -> str:
        """The characters beyond ASCII. A character that the sample's end cuts in two is left out."""
        text = codecs.getincrementaldecoder(encoding)("replace").decode(sample, len(sample) < 4096)
        return re.sub("[\0-\x7f]+", "", text)

    as_utf8 = decoded("utf-8")
    if as_utf8.count("\ufffd") <= len(as_utf8) / 5:
        return "utf-8"
    if given:
        return given
    # CP949 accepts many byte pairs by chance. Korean text stays within the 2,350 common syllables.
    as_korean = decoded("cp949")[:5000]
    hangul = sum(len(letter.encode("euc_kr")) == 2 for letter in re.findall("[가-힣ㄱ-ㅣ]", as_korean))
    hanja = len(re.findall("[\u4e00-\u9fff\uf900-\ufaff]", as_korean))
    if hangul > 0.6 * len(as_korean) and hanja <= 0.15 * len(as_korean):
        return "cp949"
    # Western text has its accents one or two at a time, where other scripts have whole words of them.
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{3,}", sample)))
    as_western = decoded("cp1252")
    if in_runs <= len(as_western) / 4 and as_western.count("\ufffd") <= len(as_western) / 100:
        return "cp1252"
    import charset_normalizer

    guess = charset_normalizer.from_bytes(sample[: sample.rfind(b"\n") + 1] or sample).best()
    raise UserError(
        f"{file} is not in UTF-8, UTF-16, CP949 or Windows-1252, as far as can be told.\n"
        f"Name its encoding, which may be data.encoding={guess.encoding if guess else 'cp932'}, "
        "or save it as UTF-8."
    )
