"""Write predictions as they come, in the format that a file's name asks for."""

import base64
import contextlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from orchestrator.data.read.sources.download import is_address
from orchestrator.data.read.sources.raw_input import input_files
from orchestrator.errors import UserError, writing_to
from orchestrator.files import unfinished_name
from orchestrator.terminal import count, note

Tables = Iterable[pa.Table]

_FORMULA = r"^\s*[=+\-@]"
_NUMBER = r"^\s*[+-]?[0-9.,]*([eE][+-]?[0-9]+)?%?\s*$"


def check_output(path: Path, input_location: str) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise UserError(f"The name {path} tells no format.\nEnd it in one of {', '.join(_WRITERS)}.")
    if path.is_dir():
        raise UserError(f"{path} is a folder.\nName a file.")
    inputs = input_files(input_location) if path.exists() and not is_address(input_location) else []
    if any(file.path.samefile(path) for file in inputs):
        raise UserError(f"--output {path} would replace the input.\nName another file.")


def write_file(tables: Tables, path: Path) -> None:
    """The file appears only once it is whole."""
    unfinished = unfinished_name(path)
    try:
        with writing_to(path, "Choose another --output."):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = unfinished.open("wb")
        with file:
            _WRITERS[path.suffix.lower()](tables, file)
        unfinished.replace(path)
    finally:
        if os.path.exists(unfinished):
            unfinished.unlink()


def print_tables(tables: Tables, as_json: bool) -> None:
    _WRITERS[".json" if as_json else ".csv"](tables, sys.stdout.buffer)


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
    opening = b"["
    for table in filter(len, tables):
        file.write(opening + ",\n".join(map(_json, table.to_pylist())).encode())
        opening = b",\n"
    file.write(b"[]\n" if opening == b"[" else b"]\n")


def _delimited(delimiter: str) -> Callable[[Tables, IO[bytes]], None]:
    def write(tables: Tables, file: IO[bytes]) -> None:
        guarded = 0
        for index, table in enumerate(_with_first_columns(tables)):
            header = [] if index else [[pa.array([name]) for name in table.column_names]]
            for columns in [*header, table.columns]:
                cells = []
                for column in columns:
                    text, formulas = _spreadsheet_text(column)
                    cells.append(_quoted(text, delimiter))
                    guarded += formulas
                lines = pc.binary_join_element_wise(*cells, delimiter).to_pylist()
                file.write("".join(f"{line}\n" for line in lines).encode())
        if guarded:
            note(
                f"Put a ' before {count(guarded, 'cell')} that a spreadsheet would run as a formula. "
                "A .jsonl or .parquet output keeps such cells as they are."
            )

    return write


def _spreadsheet_text(column: Any) -> tuple[Any, int]:
    """The cells as text that no spreadsheet runs, and how many had to change for it."""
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
    return pc.if_else(
        needs_quotes, pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', ""), text
    )


def _with_first_columns(tables: Tables) -> Iterator[pa.Table]:
    """A table has one header, so later pieces must fit the first."""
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
    return None if isinstance(value, float) and not math.isfinite(value) else value


_WRITERS = {
    ".csv": _delimited(","),
    ".tsv": _delimited("\t"),
    ".jsonl": _write_json_lines,
    ".json": _write_json,
    ".parquet": _write_parquet,
}
