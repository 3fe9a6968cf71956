"""Every record gets a prediction. Only a line with nothing on it is no record."""

import json
from pathlib import Path

import mlflow.pyfunc
import pandas as pd
import pytest

import orchestrator

_ARFF = "@relation r\n@attribute 질문 string\n@data\n"
# Each has four records, of which the second and the last are empty.
_FILES = {
    "quoted.csv": '질문\nbig\n""\n\nsmall\n""\n\n',
    "spaces.csv": "질문\r\nbig\r\n \r\n\r\nsmall\r\n \r\n",
    "two.csv": 'note,질문\n"a\n\nb",big\n,\n\n  \nb,small\n"",""',
    "two.tsv": "note\t질문\na\tbig\n\t\n\nb\tsmall\n\t\n",
    "rows.arff": f"{_ARFF}big\n?\n\n% remark\nsmall\n''\n",
    "rows.jsonl": '{"질문": "big"}\n{}\n\n{"질문": "small"}\n{"질문": null}\n',
    "rows.json": '[{"질문": "big"}, {}, {"질문": "small"}, {"질문": ""}]',
    "columns.json": '{"질문": ["big", null, "small", ""]}',
}
_TEXTS = ["big", None, "small", ""]


@pytest.fixture
def model(trained):
    return orchestrator.load(trained("text").id)


def test_each_format_gives_a_prediction_for_each_record(model, tmp_path):
    expected = model.predict(["big", "", "small", ""])["probability"]
    for name, content in _FILES.items():
        (tmp_path / name).write_bytes(content.encode())
    pd.DataFrame({"질문": _TEXTS}).to_parquet(tmp_path / "rows.parquet")

    for file in tmp_path.iterdir():
        assert model.predict(file)["probability"] == pytest.approx(expected), file.name


def test_a_sheet_of_one_column_keeps_its_empty_cells(model, tmp_path):
    pd.DataFrame({"질문": [None, "big", None, "small"]}).to_excel(tmp_path / "rows.xlsx", index=False)
    expected = model.predict(["", "big", "", "small"])["probability"]
    assert model.predict(tmp_path / "rows.xlsx")["probability"] == pytest.approx(expected)


def test_the_command_writes_a_row_for_each_record(cli, model, tmp_path):
    (tmp_path / "in.csv").write_text(_FILES["quoted.csv"], "utf-8")
    assert cli("predict", "text", tmp_path / "in.csv", "-o", tmp_path / "out.json").returncode == 0
    rows = json.loads((tmp_path / "out.json").read_bytes())
    assert [row["질문"] for row in rows] == ["big", "", "small", ""]


def test_rows_in_memory_and_requests_keep_their_empty_records(model):
    served = mlflow.pyfunc.load_model(str(Path(".orchestrator/runs", model.run_id, "files/model")))
    frame = pd.DataFrame({"질문": _TEXTS})
    for rows in (_TEXTS, frame, [{"질문": "big"}, {}, {"질문": "small"}, {"질문": None}]):
        assert len(model.predict(rows)["prediction"]) == 4
    assert len(served.predict(frame)) == 4
    assert len(served.predict(pd.DataFrame({"질문": [""]}))) == 1


def test_scoring_leaves_out_an_empty_row_as_training_does(model, tmp_path):
    rows = f"질문,grade\nbig,{model.classes[0]}\n"
    (tmp_path / "plain.csv").write_text(rows, "utf-8")
    (tmp_path / "padded.csv").write_text(f"{rows},\n", "utf-8")
    assert model.evaluate(tmp_path / "padded.csv") == model.evaluate(tmp_path / "plain.csv")
