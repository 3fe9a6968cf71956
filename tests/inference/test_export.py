"""Each format of `export` answers as the run does, or leaves nothing behind."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import orchestrator
from orchestrator.errors import UserError
from orchestrator.inference.exports import onnx, rewrites
from orchestrator.inference.exports.registry import FORMATS
from orchestrator.store.tracking.store import import_mlflow
from tests.inference.every_task import RUNS, assert_agrees, input_of, write_data
from tests.runs import SMALL

REFUSED = {("chatbot", "keras"): "as decoding does"}
QUICK = ("classification",)
# Runs the folder's own predict.py as if only the libraries that it lists were installed.
WITHOUT_TENSORFLOW = """
import runpy, sys

class Absent:
    names = sys.argv.pop(1).split()

    def find_spec(self, name, *_):
        if name in self.names:
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Absent())
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""
SCRIPT = """
import keras, numpy as np

steps = np.random.default_rng(0).normal(5, 2, (40, 5, 3)).astype("float32")
np.savez("steps.npz", x=steps)
scaling = keras.layers.Normalization()
scaling.adapt(steps)
layers = [scaling, keras.layers.LSTM(4), keras.layers.Dense(4, "gelu"), keras.layers.Dense(2)]
model = keras.Sequential([keras.Input((5, 3)), *layers])
model.compile("adam", "mse")
model.fit(steps, steps[:, 0, :2], verbose=0)
np.save("outputs.npy", model(steps))
"""


@pytest.fixture(scope="session")
def _exports():
    return {}


@pytest.fixture
def exported(trained, _exports, tmp_path_factory):
    """`exported(run, format)` gives a folder, which is shared and must stay as it is."""

    def export(run, kind):
        if (run, kind) not in _exports:
            folder = tmp_path_factory.mktemp("exports") / run
            orchestrator.load(trained(run).id).export(folder, kind)
            _exports[run, kind] = folder
        return _exports[run, kind]

    return export


@pytest.mark.parametrize(
    ("run", "kind"),
    [
        pytest.param(run, kind, marks=[] if run in QUICK else [pytest.mark.slow])
        for run in RUNS
        for kind in (("onnx", "litert") if run == "transformer" else FORMATS)  # its task is the chatbot's
    ],
)
def test_each_task_exports_to_each_format_or_is_refused(trained, exported, tmp_path, run, kind):
    model = orchestrator.load(trained(run).id)
    if reason := REFUSED.get((run, kind)):
        with pytest.raises(UserError, match=reason):
            model.export(tmp_path / "out", kind)
        assert not os.listdir(tmp_path)
        return
    folder = exported(run, kind)
    manifest = json.loads((folder / "data/model.json").read_bytes())
    assert (manifest["export"], manifest["classes"]) == (kind, model.classes)
    assert manifest["check"]["rows_are_real"] and (folder / FORMATS[kind].file).is_file()
    options = {"embeddings": True} if run in ("pairs", "similarity") else {}
    options |= {"beam": 3} if model.can_chat and kind != "litert" else {}
    assert_agrees(
        orchestrator.load(folder).predict(input_of(run), **options), model.predict(input_of(run), **options)
    )


def test_an_onnx_export_predicts_without_tensorflow_and_without_this_package(exported):
    folder = exported("classification", "onnx")
    absent = "tensorflow keras tf2onnx onnx mlflow h5py sklearn pandas pynvml hydra ray optuna"
    required = set(re.findall(r"^[\w-]+", (folder / "requirements.txt").read_text(), re.MULTILINE))
    assert "onnxruntime" in required and not required & set(absent.split())
    command = [
        sys.executable,
        "-B",
        "-c",
        WITHOUT_TENSORFLOW,
        absent,
        folder / "predict.py",
        "new.csv",
        "--json",
    ]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stderr
    assert_agrees(
        pd.DataFrame(json.loads(done.stdout)), orchestrator.load("classification").predict("new.csv")
    )


def test_an_onnx_export_is_an_mlflow_model_and_says_what_it_cannot_do(exported, cli):
    folder = exported("classification", "onnx")
    served = import_mlflow().pyfunc.load_model(str(folder)).predict(pd.read_csv("new.csv")[["size", "shop"]])
    assert_agrees(served, orchestrator.load("classification").predict("new.csv"))
    done = cli("evaluate", folder, "new.csv")
    assert done.returncode == 2 and "cannot be evaluated" in done.stderr


@pytest.mark.parametrize(
    ("provider", "status", "message"),
    [
        ("cpu", 0, "with onnxruntime's CPUExecutionProvider"),
        ("DmlExecutionProvider", 2, "install onnxruntime-directml"),
        ("abacus", 2, "has no provider abacus"),
    ],
)
def test_a_provider_is_used_or_refused(exported, cli, provider, status, message):
    done = cli("predict", exported("classification", "onnx"), "new.csv", "--provider", provider)
    assert (done.returncode, bool(done.stdout)) == (status, not status)
    assert message in done.stderr


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_listed_but_does_not_start_is_refused(exported, monkeypatch):
    folder = exported("classification", "onnx")
    import onnxruntime

    listed = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
    with pytest.raises(UserError, match="CUDAExecutionProvider did not start"):
        orchestrator.load(folder, provider="cuda")


def test_a_missing_extra_gets_one_line(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    done = cli("export", "last", "out", "--format", "onnx")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "[onnx]" in done.stderr


@pytest.mark.parametrize("error", [2e-4, np.nan])
def test_an_export_that_answers_differently_leaves_no_folder(trained, cli, tmp_path, monkeypatch, error):
    trained("classification")
    run = onnx.OnnxSession.run

    def wrong_in_the_last_row(self, batch, options):
        outputs = run(self, batch, options)
        outputs["probabilities"][11:] += error
        return outputs

    monkeypatch.setattr(onnx.OnnxSession, "run", wrong_in_the_last_row)
    done = cli("export", "classification", tmp_path / "new/out", "--format", "onnx", "--check-on", "new.csv")
    assert done.returncode == 2 and "its probabilities differs from the run's" in done.stderr
    assert not os.listdir(tmp_path)


def test_the_keras_model_has_the_best_weights_and_its_file_needs_only_keras(trained, exported):
    from orchestrator.data.columns.preprocessor import Preprocessor

    folder = exported("classification", "keras")
    model = orchestrator.load("classification")
    batch = Preprocessor.load(folder / "data/preprocessor").encode(pd.read_csv("new.csv")).take(np.arange(12))
    features = np.hstack([batch["numbers"], np.eye(3)[batch["categories"][:, 0]]])
    np.random.seed(5)
    live, loaded = model.keras_model(), keras.saving.load_model(folder / "model.keras")
    assert np.random.rand() == np.random.RandomState(5).rand()
    for network in (live, loaded):
        probabilities = keras.ops.softmax(network(features)).numpy()
        assert probabilities[:, 0] == pytest.approx(model.predict("new.csv")["probability_001"], abs=1e-6)
        assert len(network.trainable_weights) == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[None, :, None, ..., None, :, None],
        lambda x: x[:, None],
        lambda x: x[::-1, None],
        lambda x: x[1:, None, 0],
        tf.math.erfc,
    ],
)
def test_a_rewritten_graph_computes_the_same(function):
    from orchestrator.inference.stored_function import StoredFunction, store_function

    inner, values = tf.function(function, autograph=False), tf.random.stateless_normal([2, 3, 4], [0, 0])
    traced = tf.function(lambda x: {"own": function(x), "called": inner(x)}, autograph=False)
    graph, wiring = store_function(traced.get_concrete_function(tf.TensorSpec([None, None, 4])), {})
    rewrites.erfc_as_erf(graph)
    rewrites.new_axes_as_expand_dims(graph)
    for found in StoredFunction(graph, wiring, None)(values).values():
        np.testing.assert_allclose(found, function(values), atol=1e-6, strict=True)


@pytest.mark.slow
def test_what_cannot_be_converted_or_checked_is_named(workdir, cli):
    shutil.copy(Path(__file__).with_name("own_tasks.py"), workdir)
    for task, cause in (("Unconvertible", "Svd"), ("Sampling", "another output each time")):
        orchestrator.train([*SMALL, f"task._target_=own_tasks.{task}"])
        for kind in ("onnx", "litert") if task == "Unconvertible" else ("onnx",):
            done = cli("export", "last", "exports/out", "--format", kind)
            assert done.returncode == 2 and cause in done.stderr, done.stderr
            assert not Path("exports").exists()
    assert cli("export", "last", "default").returncode == 0
    done = cli("export", "last", "out", "--format", "keras")
    assert done.returncode == 0 and "those values were not checked" in done.stderr


@pytest.mark.slow
def test_a_run_whose_data_is_gone_exports_and_says_how_it_was_checked(workdir, cli):
    write_data(workdir)
    orchestrator.train(RUNS["text"])
    Path("rows.jsonl").unlink()
    done = cli("export", "last", "made-up", "--format", "keras")
    assert done.returncode == 0 and "checked on made-up rows" in done.stderr
    done = cli("export", "made-up", "real", "--format", "onnx", "--check-on", "rows.csv")
    assert "on 48 rows" in done.stderr and "warning" not in done.stderr


@pytest.mark.slow
def test_a_scripts_run_exports_to_each_format(workdir, cli_process):
    Path("train.py").write_text(SCRIPT)
    done = cli_process("run", "seed=0", "train.py")
    assert done.returncode == 0, done.stderr
    Path("train.py").unlink()
    model, expected = orchestrator.load("last"), np.load("outputs.npy")
    assert model.keras_model()(np.load("steps.npz")["x"]).numpy() == pytest.approx(expected, abs=1e-5)
    for kind in FORMATS:
        model.export(kind, kind)
        assert json.loads(Path(kind, "data/model.json").read_bytes())["check"]["rows_are_real"]
        assert orchestrator.load(kind).predict("steps.npz")["prediction"] == pytest.approx(expected, abs=1e-4)
