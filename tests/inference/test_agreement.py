"""Every way to use a run gives the same answers."""

import base64
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pandas as pd
import pytest

import orchestrator
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.store import import_mlflow
from tests.runs import curves
from tests.samples import OVERRIDES
from tests.server import free_port


def mlflow_model(run):
    return import_mlflow().pyfunc.load_model(open_store().client.download_artifacts(run.id, "model"))


every_task = pytest.mark.parametrize("task", OVERRIDES)


def new_rows(task):
    """The path of the validation rows, and the same rows as a request would hold them."""
    if task == "images":
        files = sorted(Path("new").rglob("*.png"))
        return "new", [{"image": base64.b64encode(file.read_bytes()).decode()} for file in files]
    return "new.csv", pd.read_csv("new.csv", dtype={"grade": str}).to_dict("records")


def assert_same(records, columns):
    assert len(records) == len(columns["prediction"]) > 0
    for name, values in columns.items():
        expected = values.tolist() if values.dtype == object else pytest.approx(values.tolist(), rel=1e-5)
        # A server gives whole-number labels as numbers.
        found = [str(record[name]) if values.dtype == object else record[name] for record in records]
        assert found == expected


@every_task
def test_the_command_python_and_the_mlflow_model_agree(trained, cli, task):
    run = trained(task)
    path, rows = new_rows(task)
    expected = orchestrator.load(task).predict(sorted(Path(path).rglob("*.png")) or rows)

    done = cli("predict", task, path, "--json")
    assert f"the best checkpoint of {task}, from step {run.best_step}" in done.stderr
    assert_same(json.loads(done.stdout), expected)

    model = mlflow_model(run)
    assert model.metadata.get_output_schema().input_names() == list(expected)
    assert_same(model.predict(pd.DataFrame(rows)).to_dict("records"), expected)


@every_task
def test_evaluate_repeats_the_logged_scores(trained, cli, task):
    run = trained(task)
    logged = {name: dict(points)[run.best_step] for name, points in curves(run.id).items() if "val/" in name}
    assert json.loads(cli("evaluate", task, "--json").stdout)["metrics"] == logged
    on_file = orchestrator.load(task).evaluate(new_rows(task)[0])
    assert on_file[run.main_metric.removeprefix("val/")] == pytest.approx(run.best_score, rel=1e-5)


@contextlib.contextmanager
def served(model_uri, log):
    port = free_port()
    command = [sys.executable, "-m", "mlflow", "models", "serve", "--env-manager", "local", "-m", model_uri]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | {"PATH": path},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def post(body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request, timeout=120) as response:
            return json.load(response)["predictions"]

    try:
        deadline = time.monotonic() + 300
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text("utf-8")
            with (
                contextlib.suppress(OSError),
                urllib.request.urlopen(f"http://127.0.0.1:{port}/ping", timeout=5),
            ):
                break
            time.sleep(0.2)
        yield post
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.slow
@every_task
def test_the_mlflow_server_answers_raw_json_alike(trained, tmp_path, task):
    run = trained(task)
    path, rows = new_rows(task)
    model = orchestrator.load(task)
    with served(f"runs:/{run.id}/model", tmp_path / "server.log") as post:
        assert_same(post({"dataframe_records": rows}), model.predict(path))
        assert_same(
            post({"inputs": {name: [row[name] for row in rows] for name in model.inputs}}),
            model.predict(path),
        )
        if task == "images":
            pixels = [[[200] * 3] * 6] * 6
            assert_same(post({"inputs": [pixels] * 2}), model.predict([pixels] * 2))
        if task == "chatbot":
            assert_same(post({"inputs": [row["질문"] for row in rows]}), model.predict(path))
            assert_same(post({"dataframe_records": rows, "params": {"beam": 3}}), model.predict(path, beam=3))


def test_a_request_may_hold_pixels_but_cannot_name_a_file(trained):
    mlflow = import_mlflow()
    model = mlflow_model(trained("images"))
    pixels = [[[200] * 3] * 6] * 6
    assert_same(
        model.predict(pd.DataFrame([{"image": pixels}])).to_dict("records"),
        orchestrator.load("images").predict([pixels]),
    )
    for cell in ("new/dark/0.png", {"path": "new/dark/0.png"}):
        with pytest.raises(mlflow.MlflowException, match=r"base64|cannot be read"):
            model.predict(pd.DataFrame([{"image": cell}]))
