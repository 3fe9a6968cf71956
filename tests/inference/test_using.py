import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import orchestrator
from orchestrator.errors import UserError
from tests.runs import interrupted
from tests.samples import OVERRIDES, PHRASES, read_csv, write_csv, write_samples

MODULE = """
import keras
import pyarrow.compute as pc

class Net(keras.Model):
    def __init__(self, outputs):
        super().__init__()
        self.head = keras.layers.Dense(outputs, "softmax")

    def call(self, inputs):
        return self.head(inputs)

def add_double(batch):
    return batch.append_column("double", pc.multiply(batch["size"], 2))
"""


def test_labels_come_back_as_written_with_their_probabilities(trained, cli, tmp_path):
    trained("classification")
    assert cli("predict", "classification", "new.csv", "--output", tmp_path / "out.csv").returncode == 0
    given, written = read_csv("new.csv"), read_csv(tmp_path / "out.csv")
    assert list(written[0]) == [*given[0], "prediction", "probability", "probability_001", "probability_큰"]
    for before, row in zip(given, written, strict=True):
        assert before.items() <= row.items()
        assert row["probability"] == row[f"probability_{row['prediction']}"]
        assert float(row["probability"]) >= 0.5
        assert float(row["probability_001"]) + float(row["probability_큰"]) == pytest.approx(1)


def test_numbers_come_back_in_the_users_units(trained):
    run = trained("regression")
    predicted = orchestrator.load("regression").predict("new.csv")["prediction"]
    errors = predicted - pd.read_csv("new.csv")["price"]
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(run.best_score, rel=1e-4)


def test_rows_may_take_any_usual_form(trained):
    trained("regression")
    model = orchestrator.load("regression")
    columns = {"size": [7, None], "shop": ["서울", "부산"]}
    expected = model.predict(columns)["prediction"]
    records = [{"size": "7", "shop": "서울"}, {"size": "NA", "shop": "부산"}]
    mixed = pd.DataFrame({"shop": ["서울", "부산"], "size": [7, "NA"]})
    for rows in (records, pa.table(columns), pd.DataFrame(columns), mixed):
        assert model.predict(rows)["prediction"] == pytest.approx(expected)
    assert model.predict(records[0])["prediction"] == pytest.approx(expected[:1])
    for rows, message in (([], "no rows"), (7, "Pass a list"), ({"size": [7]}, "shop")):
        with pytest.raises(UserError, match=message):
            model.predict(rows)


def test_a_predicted_file_can_be_predicted_again(trained, cli, tmp_path):
    trained("regression")
    cli("predict", "regression", "new.csv", "-o", tmp_path / "first.parquet")
    done = cli("predict", "regression", tmp_path / "first.parquet", "--json")
    assert "written as input_prediction" in done.stderr
    assert all(row["input_prediction"] == row["prediction"] for row in json.loads(done.stdout))


def test_a_large_file_is_predicted_in_pieces(trained, tmp_path):
    trained("regression")
    rows = 150_000
    pd.DataFrame({"size": np.arange(rows) % 100, "shop": "서울"}).to_csv(tmp_path / "large.csv", index=False)
    model = orchestrator.load("regression")
    first = next(model.stream(tmp_path / "large.csv"))
    assert 0 < len(first) < rows
    assert first["prediction"][3].as_py() == pytest.approx(model.predict([[3, "서울"]])["prediction"][0])


def test_each_checkpoint_can_be_chosen_and_is_named(trained, cli):
    run = trained("chatbot")
    assert orchestrator.load("chatbot", checkpoint="last").step == run.steps
    assert (
        f"the checkpoint of chatbot, from step {run.steps}"
        in cli("evaluate", run.id, "--checkpoint", run.steps).stderr
    )
    done = cli("evaluate", "chatbot", "--checkpoint", "1")
    assert done.returncode == 2
    assert str(run.steps) in done.stderr


def test_embeddings_are_unit_vectors_whose_product_is_the_cosine(trained, cli):
    trained("pairs")
    assert "embedding_질문" not in cli("predict", "pairs", "new.csv").stdout
    row = json.loads(cli("predict", "pairs", "new.csv", "--embeddings", "--json").stdout)[0]
    first, second = np.array(row["embedding_질문"]), np.array(row["embedding_answer"])
    assert (first @ first, first @ second) == pytest.approx((1, row["cosine"]), abs=1e-5)
    assert orchestrator.load("pairs").embed([row["answer"]], "answer")[0] == pytest.approx(second, abs=1e-6)


def test_chat_writes_one_line_for_each_line(trained, cli, monkeypatch):
    trained("chatbot")
    monkeypatch.setattr(sys, "stdin", io.StringIO("빨간 사과\n\n🙂 unseen\r\n"))
    model = orchestrator.load("chatbot")
    expected = [model.reply("빨간 사과", beam=2), "", model.reply("🙂 unseen", beam=2)]
    assert cli("chat", "chatbot", "--beam", "2").stdout.split("\n") == [*expected, ""]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chat", "regression"], "does not answer text"),
        (["chat", "chatbot", "--beam", "0"], "beam=0"),
        (["predict", "regression", "new.csv", "--beam", "2"], "no option beam"),
        (["predict", "regression", "new.csv", "--embeddings"], "no embeddings"),
        (["predict", "regression", "absent.csv"], "absent.csv"),
        (["predict", "chatbot", "오늘 헤어졌어"], "put it in a file"),
        (["predict", "chatbot", "안녕", "-o", "new.csv"], "put it in a file"),
        (["predict", "chatbot", "아주 긴 문장 " * 40], "put it in a file"),
        (["predict", "regression", "new.csv", "--provider", "cpu"], "regression is not one"),
        (["export", "regression", "out", "--format", "tflite"], "savedmodel, keras, onnx, litert"),
        (["predict", "regression", "new.csv", "-o", "new.csv"], "would replace the input"),
        (["predict", "regression", "ne?.csv", "-o", "new.csv"], "would replace the input"),
        (["predict", "regression", ".", "-o", "new.csv"], "would replace the input"),
        (["predict", "regression", "new.csv", "-o", "out.docx"], ".parquet"),
        (["predict", "regression", "new.csv", "-o", "new.csv/out.csv"], "new.csv is not a folder"),
        (["predict", "new.csv", "regression"], "new.csv is a file, not a run"),
        (["predict", "./exported", "new.csv"], "not a folder that `export` wrote"),
        (["chat", "chatbot", "--option", "beam=inf"], "whole number"),
        (["predict", "regresion", "new.csv"], "Did you mean regression?"),
        (["export", "regression", "pictures"], "exists already"),
    ],
)
def test_a_mistake_gets_one_message(trained, cli, arguments, message):
    trained("regression"), trained("chatbot")
    done = cli(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_an_exported_folder_stands_alone(trained, cli, tmp_path, monkeypatch):
    import tensorflow as tf

    from orchestrator.data.columns.preprocessor import Preprocessor

    trained("chatbot")
    questions = [question for question, _ in PHRASES[:3]]
    expected = orchestrator.load("chatbot").predict(questions)
    assert cli("export", "chatbot", tmp_path / "written").returncode == 0
    monkeypatch.chdir(tmp_path)
    Path("written").rename("moved")

    assert orchestrator.load("moved").predict(questions)["log_probability"] == pytest.approx(
        expected["log_probability"]
    )
    preprocessor, saved = Preprocessor.load(Path("moved/data/preprocessor")), tf.saved_model.load("moved")
    outputs = saved.signatures["serving_default"](**preprocessor.encode(questions).take(np.arange(3)))
    assert outputs["log_probability"].numpy() == pytest.approx(expected["log_probability"])
    assert preprocessor.decode_text(outputs["tokens"].numpy()) == list(expected["prediction"])

    shutil.rmtree("moved/data/graph")
    assert "data/graph is missing" in cli("chat", "moved").stderr


def test_a_run_needs_neither_its_data_nor_its_cache_nor_the_users_source(workdir, cli):
    write_samples(workdir)
    Path("gone.py").write_text(MODULE, "utf-8")
    own = ["model._target_=gone.Net", "data.transform=gone.add_double", "data.inputs=[double]"]
    run = orchestrator.train([*(text for text in OVERRIDES["classification"] if "model." not in text), *own])
    for file in ("gone.py", "rows.csv"):
        Path(file).unlink()
    shutil.rmtree(".orchestrator/cache")
    del sys.modules["gone"]

    model = orchestrator.load("last")
    assert model.evaluate("new.csv")["accuracy"] == pytest.approx(run.best_score)
    small, large = model.predict([{"size": 1}, {"size": 99}])["probability_큰"]
    assert small != large
    assert "evaluate RUN FILE" in cli("evaluate", "last").stderr


@pytest.mark.slow
def test_a_killed_run_predicts_from_what_it_saved(workdir):
    write_samples(workdir)
    interrupted([*OVERRIDES["regression"], "checkpoint.every_steps=7"], at_step=8)
    model = orchestrator.load("last", checkpoint="last")
    assert 7 <= model.step < 24
    assert np.isfinite(model.predict("new.csv")["prediction"]).all()


@pytest.mark.slow
def test_a_chatbot_recites_in_a_new_process_without_its_data_under_the_c_locale(workdir):
    write_csv("talk.csv", [{"Q": question, "A": f"{answer} 맞아요"} for question, answer in PHRASES])
    orchestrator.train(
        "+experiment=chatbot data.path=talk.csv data.inputs=[Q] data.target=A data.validation_fraction=0 "
        "model.width=32 model.units=64 model.dropout=0 optimizer.learning_rate=0.01 trainer.epochs=200 "
        "task.samples=0"
    )
    Path("talk.csv").unlink()
    shutil.rmtree(".orchestrator/cache")
    done = subprocess.run(
        [sys.executable, "-m", "orchestrator", "chat", "last"],
        input="".join(f"{question}\n" for question, _ in PHRASES).encode(),
        env=os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"},
        capture_output=True,
        check=True,
    )
    assert done.stdout.decode().splitlines() == [f"{answer} 맞아요" for _, answer in PHRASES]
    assert done.stderr.decode().splitlines() == ["Using the last checkpoint of chatbot-1, from step 200."]
