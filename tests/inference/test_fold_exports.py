"""The export of a cross-validation gives the predictions of its run."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import orchestrator
from orchestrator.errors import UserError
from orchestrator.inference.exports import savedmodel
from orchestrator.inference.exports.registry import FORMATS
from orchestrator.store.tracking.store import import_mlflow
from tests.inference.every_task import RUNS, assert_agrees, write_data

FOLDS = ["data.folds=2", "device=cpu", "run_name=folded"]


def train_folds(task):
    write_data(Path.cwd())
    overrides = [text for text in RUNS[task] if not text.startswith("data.validation_path")]
    orchestrator.train([*overrides, *FOLDS])
    return orchestrator.load("folded")


@pytest.fixture(scope="module")
def _folded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folded")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return folder, train_folds("classification")


@pytest.fixture
def model(_folded, workdir, monkeypatch):
    folder, model = _folded
    monkeypatch.chdir(folder)
    return model


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind == "savedmodel" else pytest.mark.slow) for kind in FORMATS]
)
def test_the_folder_predicts_and_serves_the_average_without_its_run(model, cli, tmp_path, monkeypatch, kind):
    rows = shutil.copy("new.csv", tmp_path)
    expected = model.predict(rows)
    alone = [orchestrator.load(f"folded-fold-{number}").predict(rows) for number in range(2)]
    assert not np.allclose(alone[0]["probability_001"], alone[1]["probability_001"], atol=1e-3)
    done = cli("export", "folded", tmp_path / "written", "--format", kind)
    assert done.returncode == 0 and "agrees with folded-fold-1" in done.stderr, done.stderr
    monkeypatch.chdir(tmp_path)
    os.rename("written", "moved")

    assert_agrees(orchestrator.load("moved").predict(rows), expected)
    assert_agrees(pd.DataFrame(json.loads(cli("predict", "moved", rows, "--json").stdout)), expected)
    served = import_mlflow().pyfunc.load_model("moved")
    assert_agrees(served.predict(pd.read_csv(rows)[["size", "shop"]]), expected)
    assert_agrees(orchestrator.load("moved/fold-1").predict(rows), alone[1])
    assert '"FOLDER/fold-1' in Path("moved/README.md").read_text()
    [warning] = served.predict(pd.DataFrame({"size": [3], "shop": ["unheard of"]}))["warning"]
    assert warning.count("shop has a value") == 1

    shutil.rmtree("moved/fold-1")
    with pytest.raises(UserError, match=r"fold-1: .* is missing"):
        orchestrator.load("moved")


@pytest.mark.slow
def test_an_export_is_evaluated_and_exported_again(model, tmp_path):
    model.export(tmp_path / "first")
    exported = orchestrator.load(tmp_path / "first")
    assert exported.evaluate("new.csv") == pytest.approx(model.evaluate("new.csv"))
    exported.export(tmp_path / "second", "onnx", check_on="new.csv")
    assert_agrees(orchestrator.load(tmp_path / "second").predict("new.csv"), model.predict("new.csv"))
    with pytest.raises(UserError, match=r"such as \S+fold-0,"):
        exported.keras_model()


@pytest.mark.slow
def test_a_later_fold_that_answers_differently_leaves_no_folder(model, tmp_path, monkeypatch):
    typed_inputs = savedmodel.typed_inputs

    def shifted_in_the_second_fold(batch, types):
        inputs = typed_inputs(batch, types)
        if any(tmp_path.rglob("fold-1")):
            inputs["numbers"] = inputs["numbers"] + 1
        return inputs

    monkeypatch.setattr(savedmodel, "typed_inputs", shifted_in_the_second_fold)
    with pytest.raises(UserError, match="Cannot export folded-fold-1 as savedmodel"):
        model.export(tmp_path / "out")
    assert not os.listdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["several", "tags"])
def test_numbers_classes_and_votes_are_those_of_the_run(cli, task):
    model = train_folds(task)
    model.export("out")
    assert_agrees(orchestrator.load("out").predict("rows.jsonl"), model.predict("rows.jsonl"))
    assert "Wrote 48 predictions" in cli("predict", "out", "rows.jsonl", "-o", "out.jsonl").stderr


@pytest.mark.slow
def test_folds_of_generated_text_are_refused_with_a_fold_to_name(cli):
    train_folds("chatbot")
    done = cli("export", "folded", "out")
    assert done.returncode == 2
    assert "only probabilities and numbers can be averaged" in done.stderr
    assert "folded-fold-0" in done.stderr
    assert not Path("out").exists()
