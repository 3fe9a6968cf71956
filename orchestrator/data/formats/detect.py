"""Tells a file's format by its content, and hands it to its reader."""

import itertools
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from orchestrator.data.formats import delimited, json_lines, numeric, text
from orchestrator.data.pieces import Origin, Piece, ReadOptions, memory_pieces, numbered
from orchestrator.errors import UserError

_IMAGE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0", re.DOTALL)
_SIGNATURES = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\x93NUMPY": "npz", b"\xd0\xcf\x11\xe0": "excel"}

Part = tuple[str | None, Iterable[Piece]]
"""Pieces in the order of their rows, and their split where the file itself names it."""


def is_image(start: bytes) -> bool:
    return _IMAGE.match(start) is not None


def format_of(path: Path, file: str) -> str:
    with text.open_plain(path, file) as stream:
        start = stream.read(512)
    for signature, name in _SIGNATURES.items():
        if start.startswith(signature):
            return name
    if start.startswith(b"PK\x03\x04"):
        return _zip_format(path)
    if start[257:262] == b"ustar":
        return "archive"
    if numeric.is_idx(start):
        return "idx"
    if start.startswith(b"\x80") and numeric.CIFAR_BATCH.fullmatch(path.name):
        return "cifar"
    return "image" if is_image(start) else "text"


def read_file(
    path: Path, file: str, options: ReadOptions, scratch: Path, partition: dict[str, str]
) -> Iterator[Part]:
    kind = format_of(path, file)
    if kind in ("parquet", "arrow", "npz") and text.decompressor(path):
        with (
            text.open_plain(path, file) as stream,
            tempfile.NamedTemporaryFile(dir=scratch, delete=False) as plain,
        ):
            shutil.copyfileobj(stream, plain)
        path = Path(plain.name)
    if kind == "text":
        yield None, _text_pieces(path, file, options)
    elif kind == "parquet":
        from orchestrator.data.formats import parquet

        yield None, parquet.pieces(path, file, partition)
    elif kind == "excel":
        from orchestrator.data.formats import excel

        yield None, excel.pieces(path, file, options)
    elif kind == "npz":
        for split, table in numeric.npz_tables(path, file):
            yield split, memory_pieces(numbered(table, Origin(file)))
    elif kind in _WHOLE_TABLES:
        yield None, memory_pieces(numbered(_WHOLE_TABLES[kind](path, file), Origin(file)))
    else:
        raise UserError(
            f"{file} is an {kind} among tables.\nPoint data.path at the files to read, as in 'data/*.csv'."
        )


def _arrow_table(path: Path, file: str) -> pa.Table:
    try:
        return pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    except pa.ArrowException as error:
        raise UserError(f"{file} is a damaged Arrow file ({error}).\nCopy or write it again.") from None


_WHOLE_TABLES = {"idx": numeric.idx_table, "cifar": numeric.cifar_table, "arrow": _arrow_table}


def _zip_format(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    except zipfile.BadZipFile:
        return "archive"
    if {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}.intersection(members):
        return "excel"
    return "npz" if all(member.endswith(".npy") for member in members) else "archive"


def _text_pieces(path: Path, file: str, options: ReadOptions) -> Iterator[Piece]:
    rest = text.blocks(path, file, options.encoding)
    first = next(rest, b"")
    blocks = itertools.chain([first], rest)
    if re.match(rb'\s*\{\s*["}]', first):
        yield from json_lines.lines_pieces(blocks, file)
    elif re.match(rb"\s*\[\s*\{", first):
        yield from json_lines.array_pieces(b"".join(blocks), file)
    elif re.match(rb"(?i)\s*<(!doctype|html|\?xml)", first):
        raise UserError(f"{file} is a web page or XML, not a table.\nPoint data.path at the data itself.")
    else:
        yield from delimited.pieces(blocks, file, options)
