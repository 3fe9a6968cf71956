"""Write predictions as they come, in the format that a file's name asks for."""

import base64
import contextlib
import functools
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from orchestrator.data.read.sources.download import is_address
from orchestrator.data.read.sources.raw_input import input_files
from orchestrator.errors import UserError
from orchestrator.files import whole_file
from orchestrator.terminal import count, note

Tables = Iterable[pa.Table]

_FORMULA = r"^\s*[=+\-@]"
_NUMBER = r"^\s*[+-]?[0-9.,]*([eE][+-]?[0-9]+)?%?\s*$"


def check_output(path: Path, input_location: str) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise UserError(f"The name {path} tells no format.\nEnd it in one of {', '.join(_WRITERS)}.")
    if path.is_dir():
        raise UserError(f"{path} is a folder.\nName a file.")
    if not path.exists() or is_address(input_location):
        return
    if any(file.path.samefile(path) for file in input_files(input_location)):
        raise UserError(f"--output {path} would replace the input.\nName another file.")


def write_file(tables: Tables, path: Path) -> None:
    """Write the file, which appears only once it is whole."""
    with whole_file(path) as unfinished, unfinished.open("wb") as file:
        _WRITERS[path.suffix.lower()](tables, file)


def print_tables(tables: Tables, suffix: str) -> None:
    _WRITERS[suffix](tables, sys.stdout.buffer)


def _write_parquet(tables: Tables, file: IO[bytes]) -> None:
    writer = None
    with contextlib.ExitStack() as stack:
        for table in _with_first_columns(tables):
            writer = writer or stack.enter_context(pq.ParquetWriter(file, table.schema))
            try:
                writer.write_table(table.cast(writer.schema))
            except pa.ArrowException as error:
                raise UserError(
                    f"A column changes its type, which Parquet cannot hold: {error}.\nWrite .csv or .jsonl."
                ) from None


def _write_json_lines(tables: Tables, file: IO[bytes]) -> None:
    for table in tables:
        file.write("".join(f"{_json(row)}\n" for row in table.to_pylist()).encode())


def _write_json(tables: Tables, file: IO[bytes]) -> None:
    separator = b""
    for table in filter(len, tables):
        file.write((separator or b"[") + ",\n".join(map(_json, table.to_pylist())).encode())
        separator = b",\n"
    file.write(b"]\n" if separator else b"[]\n")


def _write_delimited(delimiter: str, tables: Tables, file: IO[bytes]) -> None:
    guarded = 0
    for index, table in enumerate(_with_first_columns(tables)):
        if index == 0:
            guarded += _write_lines([pa.array([name]) for name in table.column_names], delimiter, file)
        guarded += _write_lines(table.columns, delimiter, file)
    if guarded:
        note(
            f"Put a ' before {count(guarded, 'cell')} that a spreadsheet would run as a formula. "
            "A .jsonl or .parquet output keeps such cells as they are."
        )


def _write_lines(columns: list[Any], delimiter: str, file: IO[bytes]) -> int:
    """Write a line for each row, and return how many cells were kept from running as formulas."""
    cells = []
    guarded = 0
    for column in columns:
        text, formulas = _spreadsheet_text(column)
        cells.append(_quoted(text, delimiter))
        guarded += formulas
    lines = pc.binary_join_element_wise(*cells, delimiter).to_pylist()
    file.write("".join(f"{line}\n" for line in lines).encode())
    return guarded


def _spreadsheet_text(column: Any) -> tuple[Any, int]:
    """Return the cells as text that no spreadsheet runs, and how many had to change for it."""
    kind = column.type
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        column = pa.array([None if cell is None else _json(cell) for cell in column.to_pylist()], pa.string())
    elif pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        column = pa.array([cell and _plain(cell) for cell in column.to_pylist()], pa.string())
    text = column.cast(pa.string()).fill_null("")
    if pa.types.is_floating(kind) or pa.types.is_integer(kind):
        return text, 0
    runs = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER))
    return pc.if_else(runs, pc.binary_join_element_wise("'", text, ""), text), pc.sum(runs).as_py() or 0


def _quoted(text: Any, delimiter: str) -> Any:
    # A semicolon too: some spreadsheets split at it, and would find a formula behind it.
    needs_quotes = pc.match_substring_regex(text, f'[{delimiter};"\\r\\n]')
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(needs_quotes, quoted, text)


def _with_first_columns(tables: Tables) -> Iterator[pa.Table]:
    """Give each piece the columns of the first, as a file has one header."""
    schema = None
    for table in tables:
        schema = schema or table.schema
        if table.column_names != schema.names:
            if new := set(table.column_names) - set(schema.names):
                raise UserError(
                    f"The input gains the column {min(new)} after its first rows. Write .jsonl instead."
                )
            for field in schema:
                if field.name not in table.column_names:
                    table = table.append_column(field.name, pa.nulls(len(table), field.type))
            table = table.select(schema.names)
        yield table


def _json(value: Any) -> str:
    return json.dumps(_plain(value), ensure_ascii=False, default=str)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


_WRITERS: dict[str, Callable[[Tables, IO[bytes]], None]] = {
    ".csv": functools.partial(_write_delimited, ","),
    ".tsv": functools.partial(_write_delimited, "\t"),
    ".jsonl": _write_json_lines,
    ".json": _write_json,
    ".parquet": _write_parquet,
}
