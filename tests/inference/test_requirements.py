"""An exported folder needs what its requirements.txt lists, and not this package."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest

import orchestrator
from orchestrator.inference.mlflow_model import SERVING_LIBRARIES
from tests.inference.test_agreement import assert_same, new_rows

# Each with the names that it is imported by.
FOR_TRAINING_ONLY = {
    "chatterbot-corpus": ["chatterbot_corpus"],
    "hydra-core": ["hydra", "omegaconf"],
    "jinja2": [],  # MLflow imports it too
    "optuna": ["optuna"],
    "pooch": ["pooch"],
    "ray": ["ray"],
    "wrapt": [],  # TensorFlow imports it too
}
PREDICT = """
import importlib.util, json, sys
import mlflow, pandas

assert not importlib.util.find_spec("orchestrator")
for folder, rows in json.load(sys.stdin).items():
    print(json.dumps(mlflow.pyfunc.load_model(folder).predict(pandas.DataFrame(rows)).to_dict("records")))
"""


def test_each_dependency_is_listed_for_serving_or_is_for_training_only():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    required = project["dependencies"]
    assert {re.match(r"[\w.-]+", text)[0] for text in required} == {*SERVING_LIBRARIES, *FOR_TRAINING_ONLY}


@pytest.mark.slow
def test_mlflow_runs_an_exported_folder_without_this_package(trained, tmp_path):
    absent = {"orchestrator", *(name for names in FOR_TRAINING_ONLY.values() for name in names)}
    (libraries := tmp_path / "site-packages").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.partition("-")[0] not in absent:
            (libraries / entry.name).symlink_to(entry)
    requests, expected = {}, []
    for task in ("classification", "images", "chatbot"):
        model = orchestrator.load(trained(task).id)
        model.export(tmp_path / task)
        path, requests[task] = new_rows(task)
        expected.append(model.predict(path))

    done = subprocess.run(
        [sys.executable, "-S", "-c", PREDICT],
        input=json.dumps(requests),
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(libraries)},
        capture_output=True,
        text=True,
        check=False,
    )

    assert done.returncode == 0, done.stderr
    for line, columns in zip(done.stdout.splitlines(), expected, strict=True):
        assert_same(json.loads(line), columns)
