import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import orchestrator
from orchestrator.errors import UserError
from orchestrator.terminal import score_text
from tests.runs import SMALL
from tests.samples import OVERRIDES, write_samples

IMAGES = np.zeros((2, 8, 8), np.uint8)
UNUSUAL = ["data.source=own_tasks.sequences", "model._target_=own_tasks.Unusual", "trainer.epochs=2"]


@pytest.fixture(autouse=True)
def _project(workdir):
    shutil.copy(Path(__file__).with_name("own_tasks.py"), workdir)


@pytest.mark.slow
def test_tables_constants_loops_and_keras_metrics_are_stored():
    run = orchestrator.train([*UNUSUAL, "task.metrics=[auc]"])
    model = orchestrator.load("last", checkpoint="last")
    assert model.evaluate() == {name: run.metrics[name] for name in ("val/loss", "val/accuracy", "val/auc")}
    model.export("out")
    steps = np.array([[10] * 5, [30] * 5])
    saved = tf.saved_model.load("out")
    probabilities = saved.signatures["serving_default"](x=steps)["probabilities"].numpy()
    assert probabilities[:, 1] == pytest.approx(model.predict(steps)["probability_1"])
    assert probabilities[0, 1] != probabilities[1, 1]


def test_a_task_predicts_with_its_own_variables_options_and_outputs(cli):
    run = orchestrator.train([*SMALL, "task._target_=own_tasks.Counting"])
    model = orchestrator.load("last", checkpoint="last")
    assert {name: values[0] for name, values in model.predict(IMAGES).items()} == {
        "prediction": 2 * run.steps,
        "more_word": "안녕",
    }
    np.savez("images.npz", x=IMAGES)
    rows = json.loads(cli("predict", "last", "images.npz", "--option", "factor=-1", "--json").stdout)
    assert [row["prediction"] for row in rows] == [0, 0]


def test_a_score_in_python_trains_and_predicts_but_cannot_be_evaluated_later(capsys):
    orchestrator.train([*SMALL, "task._target_=own_tasks.ScoresInPython"])
    assert "will not be evaluated later. ScoresInPython.scores" in capsys.readouterr().err
    model = orchestrator.load("last")
    assert model.predict(IMAGES)["prediction"][0] in model.classes
    with pytest.raises(UserError, match=r"tf\.numpy_function"):
        model.evaluate()


def test_an_own_loss_on_numbers_still_predicts_in_the_users_units(workdir):
    write_samples(workdir)
    run = orchestrator.train([*OVERRIDES["regression"], "task._target_=own_tasks.AbsoluteError"])
    errors = orchestrator.load("last").predict("new.csv")["prediction"] - pd.read_csv("new.csv")["price"]
    spread = pd.read_csv("rows.csv")["price"].std(ddof=0)
    assert errors.abs().mean() == pytest.approx(run.best_score * spread, rel=1e-3)


def test_a_predict_that_fails_does_not_stop_training(capsys):
    run = orchestrator.train([*SMALL, "task._target_=own_tasks.CannotPredict"])
    assert "will not predict later" in capsys.readouterr().err
    model = orchestrator.load("last")
    assert model.evaluate()["val/loss"] == run.best_score
    with pytest.raises(UserError, match="no such key"):
        model.predict(IMAGES)


@pytest.mark.slow
def test_a_graph_traced_beside_a_gpu_holds_no_device_and_no_cudnn(monkeypatch):
    from orchestrator.engine.evaluation import trace_scorer
    from orchestrator.workloads.configured import execute

    def ops(graph):
        return {
            (node.op, node.device)
            for part in (graph.node, *(f.node_def for f in graph.library.function))
            for node in part
        }

    def export_beside_a_gpu(task, _scorer, signature, state, folder):
        with monkeypatch.context() as patch:
            patch.setattr(tf.config, "list_logical_devices", lambda kind=None: ["a GPU"])
            with tf.device("GPU:0"):
                scorer = trace_scorer(task, signature)
                assert any(op.startswith("CudnnRNN") for op, _ in ops(scorer.measure.graph.as_graph_def()))
                export_graph(task, scorer, signature, state, folder)

    export_graph = execute.export_graph
    monkeypatch.setattr(execute, "export_graph", export_beside_a_gpu)
    run = orchestrator.train(UNUSUAL)
    for name in ("predict", "measure"):
        stored = tf.compat.v1.GraphDef.FromString(
            Path(f".orchestrator/runs/{run.id}/files/graph/{name}.pb").read_bytes()
        )
        assert not any(op.startswith("Cudnn") or device for op, device in ops(stored))
    assert orchestrator.load("last", "last").evaluate()["val/loss"] == pytest.approx(run.metrics["val/loss"])


@pytest.mark.slow
def test_a_run_on_two_replicas_loads_on_one_device(cli_process):
    done = cli_process(*SMALL, "device=cpu", "device.cpu_replicas=2", "model.batch_norm=true")
    assert done.returncode == 0, done.stderr
    model = orchestrator.load("last", checkpoint="last")
    assert f"val/loss {score_text(model.evaluate()['val/loss'])}" in done.stdout
    assert len(model.predict(IMAGES)["prediction"]) == 2
