"""A table written in any form that people use reads back the same."""

import gzip
import json
import random
import unicodedata

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from orchestrator.data.read.formats import data_file
from orchestrator.data.read.formats.data_file import DataFile
from orchestrator.data.read.formats.registry import read_file
from orchestrator.data.read.tables.pieces import ReadOptions
from tests.data.preparing import contents, csv_text, prepared, write

KOREAN = ["안녕하세요", "오늘", "날씨가", "좋네요", "ㅋㅋ", "밥은", "먹었어?"]
WESTERN = ["café", "naïve", "Straße", "l’été", "señor", "déjà", "vu"]
AWKWARD = ['"quoted"', 'a"b', "x,y", "a;b", "p|q", "null", "None", "001", "two\nlines"]
HEADER = ["body text", "amount", "code", "label"]
seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


def make_table(chance, words):
    def row():
        amount = None if chance.random() < 0.1 else round(chance.uniform(-5000, 90_000), 2)
        sentence = " ".join(chance.choices(words * 3 + AWKWARD, k=chance.randint(3, 8)))
        return [sentence, amount, chance.choice(["001", "01", "None"]), chance.choice([*words[:2], "null"])]

    return [row() for _ in range(40)]


def as_parquet(rows):
    pq.write_table(pa.table(list(zip(*rows, strict=True)), HEADER), "train.gzip", compression="gzip")
    return "train.gzip"


def as_delimited(rows, chance, encoding):
    delimiter = chance.choice(",\t;|")
    thousands, decimal = chance.choice([("", "."), (",", "."), ("", ","), (".", ","), (" ", ",")])
    missing = chance.choice(["", "NA", "?"])
    form = "NFD" if "utf" in encoding and chance.random() < 0.5 else "NFC"
    spaces = " " * chance.randint(0, 2)

    def number(value):
        marks = str.maketrans({",": thousands, ".": decimal})
        return missing if value is None else f"{value:,.2f}".translate(marks)

    lines = [[words, number(amount), code, spaces + label + spaces] for words, amount, code, label in rows]
    for _ in range(chance.randint(0, 2)):
        lines.insert(chance.randrange(len(lines)), chance.choice([[], [""] * 4]))
    header = [chance.choice([name, name.upper(), f" {name.title()} "]) for name in HEADER]
    titles = chance.choice([[], [["Quarterly report"], []], [["Report", "", "", ""]]])
    content = csv_text([*titles, header, *lines], delimiter=delimiter, quoting=chance.choice([0, 1]))
    content = unicodedata.normalize(form, content).replace("\n", chance.choice(["\n", "\r\n", "\r"]))
    data = content.encode(encoding)
    return write("table.txt", gzip.compress(data) if chance.random() < 0.3 else data)


def as_json_lines(rows):
    records = [dict(zip(HEADER, row, strict=True)) for row in rows]
    return write("table.json", "".join(json.dumps(record) + "\n" for record in records))


def as_workbook(rows):
    book = openpyxl.Workbook()
    for row in [["Report"], [], HEADER, *rows]:
        book.active.append(row)
    book.save("table.xlsx")
    return "table.xlsx"


def result(path):
    dataset = prepared(path, inputs=HEADER[:3], target="label")
    return contents(dataset), dataset.preprocessor.classes, dataset.preprocessor.tokenizer.model


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp949", "cp1252"])
def test_delimited_text_gives_the_store_of_a_clean_parquet_file(encoding):
    chance = random.Random(encoding)
    rows = make_table(chance, WESTERN if encoding == "cp1252" else KOREAN)
    clean = result(as_parquet(rows))
    for _ in range(10):
        assert result(as_delimited(rows, chance, encoding)) == clean


@pytest.mark.parametrize("form", [as_json_lines, as_workbook])
def test_typed_formats_give_the_store_of_a_clean_parquet_file(form):
    rows = make_table(random.Random(0), KOREAN)
    assert result(form(rows)) == result(as_parquet(rows))


def read_cells(path):
    options = ReadOptions(wanted=["first", "last"])
    [(_, pieces)] = read_file(DataFile(path, path.name, options))
    chunks = [chunk for piece in pieces for chunk in piece.chunks()]
    assert not [row for chunk in chunks for row in chunk.rejected]
    rows = [list(row.values()) for chunk in chunks for row in chunk.table.to_pylist()]
    return rows, [line for chunk in chunks for line in chunk.positions.to_pylist()]


def tables(alphabet):
    cell = st.text(alphabet, max_size=6)
    row = st.tuples(cell, cell).map(lambda cells: [cells[0], "x", cells[1]])
    return st.lists(row, min_size=1, max_size=30)


@settings(seeded, max_examples=300)
@given(tables('a한 ",;|\t\n'), st.sampled_from(",;\t|"), st.sampled_from([0, 1]), st.integers(150, 400))
def test_quoted_fields_and_their_lines_survive_any_cut_into_blocks(
    monkeypatch, rows, delimiter, quoting, block
):
    monkeypatch.setattr(data_file, "BLOCK_BYTES", block)
    rows = [["plain", 'proof of "quoting"', "plain"]] * 3 + rows
    content = csv_text([["first", "middle", "last"], *rows], delimiter=delimiter, quoting=quoting)
    lines = [2 + index + "".join(sum(rows[:index], [])).count("\n") for index in range(len(rows))]  # noqa: RUF017
    assert read_cells(write("any.csv", content)) == (rows, lines)


@settings(seeded, max_examples=200)
@given(tables('a ",'))
def test_stray_quotes_in_a_tsv_are_ordinary_characters(rows):
    rows = [['she said "no" twice', "x", "plain"]] * 2 * len(rows) + rows + [["last", "x", "row"]]
    path = write("any.tsv", "".join("\t".join(row) + "\n" for row in [["first", "middle", "last"], *rows]))
    assert read_cells(path)[0] == rows
