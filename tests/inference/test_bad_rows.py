"""A run that skips bad rows still gives one line of output for each record of its input."""

import csv
import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import orchestrator
from orchestrator.data.read.tables import pieces
from orchestrator.errors import UserError

# Word and number, too many fields, good, too many, good, word, good, too many.
NEW = "id,depth\na,deep\nb,1,2\nc,5\nd,1,2\ne,70\nf,shallow\ng,9\nh,1,2\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wells")
    rows = [f"{n * 7 % 80}.5,{'dry' if n * 7 % 80 < 40 else 'wet'}" for n in range(80)]
    (folder / "wells.csv").write_text("\n".join(["depth,state", *rows]))
    data = ["data.path=wells.csv", "data.target=state", "data.on_bad_row=skip"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        orchestrator.train(["+experiment=table", *data, "trainer.epochs=1", "trainer.jit=false"])
    return folder


@pytest.fixture
def model(folder, workdir):
    Path("new.csv").write_text(NEW)
    return orchestrator.load("last", tracking_uri=str(folder))


@pytest.mark.parametrize("rows_in_a_piece", [1, 2, 100])
def test_each_bad_row_keeps_its_place_with_no_prediction(model, monkeypatch, rows_in_a_piece):
    monkeypatch.setattr(pieces, "CHUNK_ROWS", rows_in_a_piece)
    rows = [row for table in model.stream("new.csv") for row in table.to_pylist()]
    first, second, third = model.predict({"depth": [5, 70, 9]})["probability_wet"]
    assert [row["id"] for row in rows] == ["a", None, "c", None, "e", "f", "g", None]
    expected = [None, None, first, None, second, None, third, None]
    assert [row["probability_wet"] for row in rows] == pytest.approx(expected, abs=1e-6)


def test_the_files_that_predict_writes_line_up_with_its_input(model, folder, cli):
    for output in ("out.csv", "out.parquet"):
        done = cli("predict", "last", "new.csv", "--output", output, f"tracking.uri={folder}")
        assert "Wrote 3 predictions" in done.stderr
    has_prediction = [False, False, True, False, True, False, True, False]
    rows = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert [bool(row["prediction"]) for row in rows] == has_prediction
    assert pq.read_table("out.parquet")["prediction"].is_valid().to_pylist() == has_prediction


def test_a_malformed_last_line_stays_before_the_next_files_rows(model):
    Path("parts").mkdir()
    Path("parts/1.jsonl").write_text(json.dumps({"depth": 1}) + "\n{broken\n")
    Path("parts/2.jsonl").write_text(json.dumps({"depth": 2}) + "\n")
    rows = [row for table in model.stream("parts") for row in table.to_pylist()]
    assert [row["depth"] for row in rows] == [1, None, 2]


def test_arrays_cannot_show_a_gap_so_predict_in_python_names_the_row(model):
    with pytest.raises(UserError, match=r"new\.csv, line \d"):
        model.predict("new.csv")


def test_evaluate_refuses_to_score_other_rows_as_the_runs_own(model, folder):
    rows = (folder / "wells.csv").read_text().splitlines()
    Path("wells.csv").write_text("\n".join([rows[0], *reversed(rows[1:])]))
    with pytest.raises(UserError, match="The data has changed since the run was trained"):
        model.evaluate()
