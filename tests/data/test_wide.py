"""Tables of very many columns are read in longer chunks, which changes nothing that a user sees."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.data.build import wide
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.read.formats import data_file
from tests.data.preparing import csv_text, everything, labels, prepared, refusal, write


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(data_file, "BLOCK_BYTES", 300)
    monkeypatch.setattr(wide, "WIDE_COLUMNS", 3)
    monkeypatch.setattr(wide, "ENOUGH_ROWS", 100)


@pytest.fixture
def chunk_rows(monkeypatch):
    """The length of each chunk that was encoded."""
    lengths, encode = [], Preprocessor.encode_chunk

    def counted(preprocessor, chunk, **options):
        lengths.append(len(chunk))
        return encode(preprocessor, chunk, **options)

    monkeypatch.setattr(Preprocessor, "encode_chunk", counted)
    return lengths


def rows(count, start=0):
    return [(index * 1.5, index % 7 / 4, "ab"[index % 2]) for index in range(start, start + count)]


def csv_files():
    write("set/train.csv", csv_text([("x", "z", "y"), *rows(250)]))
    write("set/test.csv", csv_text([("x", "z", "y"), *rows(60, 250)]))


def json_that_changes_a_type():
    records = [{"x": x if x < 200 else str(x), "z": z, "y": y} for x, z, y in rows(250)]
    write("set/train.jsonl", "".join(json.dumps(record) + "\n" for record in records))


@pytest.mark.parametrize("write_files", [csv_files, json_that_changes_a_type])
def test_joined_pieces_give_the_same_rows_in_fewer_chunks(write_files, chunk_rows, monkeypatch):
    def outcome():
        chunk_rows.clear()
        dataset = prepared("set", target="y")
        splits = {name: split for name, split in dataset.splits.items() if len(split)}
        numbers = np.concatenate([everything(split)["numbers"] for split in splits.values()])
        found = {name: labels(dataset, name) for name in splits}
        shutil.rmtree(dataset.folder)
        return numbers, found, len(chunk_rows)

    write_files()
    numbers, found, chunks = outcome()
    monkeypatch.setattr(wide, "WIDE_COLUMNS", 4)
    plain_numbers, plain_found, plain_chunks = outcome()
    np.testing.assert_allclose(numbers, plain_numbers, atol=1e-6)
    assert found == plain_found and chunks <= plain_chunks / 2


def test_a_joined_chunk_ends_once_it_has_enough_bytes(chunk_rows, monkeypatch):
    monkeypatch.setattr(wide, "ENOUGH_BYTES", 1000)
    prepared(write("rows.csv", csv_text([("x", "z", "y"), *rows(250)])), target="y")
    assert 30 < max(chunk_rows) < 80


def test_a_bad_row_in_a_joined_piece_is_named_by_its_line():
    lines = rows(250)
    lines[180] = (1, 2, "")
    assert "rows.csv, line 182" in refusal(write("rows.csv", csv_text([("x", "z", "y"), *lines])), target="y")


@pytest.mark.parametrize("writer", [pq.ParquetWriter, pa.ipc.new_stream])
def test_parts_of_a_file_may_together_have_more_categories_than_their_codes_can_number(writer, monkeypatch):
    monkeypatch.setattr(wide, "ENOUGH_ROWS", 1000)

    def part(number):
        codes = pa.array(np.arange(300) % 100, pa.int8())
        kinds = pa.DictionaryArray.from_arrays(codes, [f"kind {number} {code}" for code in range(100)])
        return pa.table({"x": np.arange(300.0) % 7, "z": np.arange(300.0) % 5, "y": kinds})

    with writer("rows", part(0).schema) as file:
        for number in range(3):
            file.write_table(part(number))
    dataset = prepared("rows", target="y")
    expected = [label for number in range(3) for label in part(number)["y"].to_pylist()]
    assert sorted(labels(dataset) + labels(dataset, "validation")) == sorted(expected)
