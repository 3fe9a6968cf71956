import contextlib
import functools

import pytest

import orchestrator
from tests.inference.every_task import RUNS, write_data


@pytest.fixture(scope="session")
def _shared_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    write_data(folder)

    @functools.cache
    def train(task):
        with contextlib.chdir(folder):
            return orchestrator.train([*RUNS[task], f"run_name={task}"])

    return folder, train


@pytest.fixture
def trained(_shared_runs, workdir, monkeypatch):
    """`trained(task)` gives a finished run of that name. The working folder is shared; `tmp_path` is not."""
    folder, train = _shared_runs
    monkeypatch.chdir(folder)
    return train
