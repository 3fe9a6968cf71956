import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.errors import UserError
from orchestrator.inference.prediction_files import write_file

AWKWARD = ['say "hi"', "a,b", "a\tb", "two\nlines", "a;=1+1", "001", "ㅋㅋ", "-3.5", "+1e-3", "-", ""]
FORMULAS = ["=1+1", "@SUM(A1)", "+A1", "-A1", "-1+1", "\t=1"]


def in_pieces(cells):
    return (pa.table({"=name": [cell], "number": [-0.5]}) for cell in cells)


@pytest.mark.parametrize(("suffix", "delimiter"), [(".csv", ","), (".tsv", "\t")])
def test_text_reads_back_and_no_cell_is_a_formula(tmp_path, capsys, suffix, delimiter):
    write_file(in_pieces(AWKWARD + FORMULAS), path := tmp_path / f"out{suffix}")
    with path.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file, delimiter=delimiter)
    assert header == ["'=name", "number"]
    assert rows == [[cell, "-0.5"] for cell in [*AWKWARD, *(f"'{formula}" for formula in FORMULAS)]]
    assert "7 cells" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("suffix", "read"),
    [
        (".json", lambda path: json.loads(path.read_bytes())),
        (".jsonl", lambda path: list(map(json.loads, path.read_bytes().splitlines()))),
        (".parquet", lambda path: pq.read_table(path).to_pylist()),
    ],
)
def test_other_formats_keep_every_cell_as_it_is(tmp_path, suffix, read):
    write_file(in_pieces(AWKWARD + FORMULAS), path := tmp_path / f"out{suffix}")
    assert read(path) == [{"=name": cell, "number": -0.5} for cell in AWKWARD + FORMULAS]


def test_lists_bytes_and_missing_values_fit_in_a_csv(tmp_path):
    table = pa.table({"vector": [[0.5, float("nan")], None], "bytes": [b"\xff", b""], "flag": [True, None]})
    write_file([table, table.select(["flag"])], path := tmp_path / "out.csv")
    assert path.read_text("utf-8") == 'vector,bytes,flag\n"[0.5, null]",/w==,true\n,,\n,,true\n,,\n'


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_failure_leaves_the_earlier_file_and_nothing_else(tmp_path, name):
    (path := tmp_path / name).write_text("earlier", "utf-8")
    with pytest.raises(UserError, match="gains the column b"):
        write_file([pa.table({"a": [1]}), pa.table({"b": [1]})], path)
    assert [(file, file.read_text("utf-8")) for file in tmp_path.iterdir()] == [(path, "earlier")]
