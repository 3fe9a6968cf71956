"""Excel workbooks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from python_calamine import CalamineWorkbook

from orchestrator.data.read.formats.data_file import DataFile, Part, refusing_damage
from orchestrator.data.read.tables.arrays import cell_text, cells_to_arrow
from orchestrator.data.read.tables.header import HEAD_ROWS, find_header
from orchestrator.data.read.tables.names import header_names
from orchestrator.data.read.tables.pieces import Chunk, memory_pieces
from orchestrator.errors import UserError, did_you_mean

_WORKBOOK_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}


def recognises(file: DataFile) -> bool:
    is_old_excel = file.start.startswith(b"\xd0\xcf\x11\xe0")
    return is_old_excel or not _WORKBOOK_MEMBERS.isdisjoint(file.zip_members())


def read(source: DataFile) -> Iterator[Part]:
    file = source.name
    options = source.options
    sheets = _read_sheets(source.path, file, options.sheet)
    headers = {
        sheet: find_header([list(map(cell_text, row)) for row in rows[:HEAD_ROWS]], file, options)
        for sheet, rows in sheets.items()
    }
    sheet = max(headers, key=lambda sheet: (headers[sheet].hits, len(headers[sheet].cells) > 1))
    header = headers[sheet]
    rows = sheets[sheet]
    header.require_names(file)
    remark = header.remark(file)
    if len(sheets) > 1:
        remark += f" {file}: read the sheet {sheet}, one of {len(sheets)}; data.sheet chooses another."
    names = header_names(header.cells, file, options.wanted)
    if len(names) != len(rows[0]):
        raise UserError(
            f"{file} has {len(rows[0])} columns, and data.columns names {len(names)}.\n"
            "Give it one name for each column."
        )
    origin = source.origin(remark=remark.strip(), spreadsheet=True)
    body = dict(enumerate(rows[header.end :], header.end + 1))
    if not origin.keeps_empty_rows:
        body = {number: row for number, row in body.items() if _holds_anything(row)}
    elif len(names) > 1:  # in a lone column, a sheet has no other way to hold an empty cell
        body = {number: row for number, row in body.items() if any(cell != "" for cell in row)}
    columns = []
    for column in range(len(names)):
        cells = [None if row[column] == "" else row[column] for row in body.values()]
        columns.append(cells_to_arrow(cells))
    positions = pa.array(list(body), pa.int64())
    yield None, memory_pieces(Chunk(pa.table(columns, names), origin, positions))


def _read_sheets(path: Path, file: str, chosen: str | None) -> dict[str, list[list[Any]]]:
    with (
        refusing_damage(f"{file} cannot be read as a workbook", "Save it again as .xlsx or CSV."),
        path.open("rb") as stream,
        CalamineWorkbook.from_filelike(stream) as book,
    ):
        names = book.sheet_names
        if chosen is not None:
            if chosen not in names:
                raise UserError(f"{file} has no sheet {chosen}. {did_you_mean(chosen, names)}")
            names = [chosen]
        sheets = {}
        for name in names:
            sheet = book.get_sheet_by_name(name)
            rows = sheet.to_python()
            if sheet.start and any(map(_holds_anything, rows)):
                # Blank rows in place of those above the table keep the sheet's own row numbers.
                sheets[name] = [[""] * len(rows[0])] * sheet.start[0] + rows
    if not sheets:
        raise UserError(f"{file} is empty.")
    return sheets


def _holds_anything(row: list[Any]) -> bool:
    return any(not isinstance(cell, str) or cell.strip() for cell in row)
