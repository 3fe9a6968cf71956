import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import absl.logging
import pytest

from orchestrator.runtime.devices.process_state import state
from orchestrator.runtime.devices.runtime import has_started

# This comes before a test module imports TensorFlow, so that runs here and in new processes agree.
state.choose_kernels()
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR"] = os.environ["MLFLOW_HTTP_REQUEST_BACKOFF_JITTER"] = "0"
os.environ.pop("MLFLOW_TRACKING_URI", None)
# When logging is configured anew, absl closes its stream, which would otherwise be pytest's capture file.
absl.logging.get_absl_handler().python_handler.setStream(sys.__stderr__)
pytest.register_assert_rewrite("tests.runs")


@pytest.fixture(autouse=True)
def _own_main_module(monkeypatch):
    """A script that runs in this process replaces `__main__`, which multiprocessing would run again."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """An empty working folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli(workdir, capsys):
    """Run a command in this process, which is quick, and return its status and output."""
    from orchestrator.cli.main import dispatch

    def run(*arguments):
        capsys.readouterr()
        status = dispatch([str(argument) for argument in arguments])
        output = capsys.readouterr()
        return subprocess.CompletedProcess(arguments, status, output.out, output.err)

    level, handlers = logging.root.level, logging.root.handlers[:]
    yield run
    logging.root.setLevel(level)  # Hydra's help sends all logging to this test's output
    logging.root.handlers[:] = handlers


@pytest.fixture
def cli_process(workdir):
    """Run a command in a new process, as a user would."""

    def run(*arguments, **options):
        command = [sys.executable, "-m", "orchestrator", *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, encoding="utf-8", timeout=600, check=False, **options
        )

    return run


@pytest.fixture(scope="session")
def shared_data():
    folder = os.environ.get("ORCHESTRATOR_TEST_DATA")
    if not folder:
        pytest.skip("ORCHESTRATOR_TEST_DATA does not name the folder of public data sets")
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def _stores_from_a_template(tmp_path_factory):
    """MLflow takes seconds to create its tables. New processes, which this does not reach, still do that."""
    from orchestrator.compat import mlflow as compat
    from orchestrator.store.tracking.connection import store_at

    create_tables = compat.create_tables
    template = tmp_path_factory.mktemp("template") / "mlflow.db"

    def copy_tables(uri, _artifact_location):
        if not template.exists():
            create_tables(store_at(str(template)).uri, str(template.parent / "mlruns"))
        shutil.copyfile(template, store_at(uri).database)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compat, "create_tables", copy_tables)
        yield


def pytest_collectreport():
    """Start TensorFlow as a run does, before a later test module makes a tensor as it is imported.

    Runs here and in new processes then have the same threads, kernels and bits.
    """
    if "tensorflow" in sys.modules and not has_started():
        from orchestrator.config.placement import DeviceSettings
        from orchestrator.runtime.devices.device import use_device

        with use_device(DeviceSettings()):
            pass


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    from tests.server import MlflowServer

    server = MlflowServer(tmp_path_factory.mktemp("server"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def proxy(server):
    """The way to `server`, on which a test can delay or refuse requests."""
    from tests.server import Proxy

    with Proxy(server.port) as proxy:
        yield proxy
