import os
import subprocess
import sys
from pathlib import Path

import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)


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

    return run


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
