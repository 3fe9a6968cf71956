"""What a job keeps between being started and training: its secrets, and its advice after a signal."""

import signal

from orchestrator.config.compose import compose
from orchestrator.config.identity import modules_of
from orchestrator.credentials import detection
from orchestrator.credentials.stored_files import stored_modules
from orchestrator.errors import Stopped
from orchestrator.jobs import run as life_cycle
from orchestrator.jobs.spec import JobOrigin, JobSpec, using_code
from orchestrator.runs.stored_config import stored_values
from orchestrator.workloads.configured.workload import ConfiguredWorkload

SECRET = "MADEup771x"


def test_another_process_hides_the_secrets_that_the_stored_code_lacks(workdir, monkeypatch):
    monkeypatch.setattr(detection, "_remembered", set())
    (workdir / "train.py").write_text(f"PASSWORD = {SECRET!r}\n")
    config = compose(["script.path=train.py", f"notes={SECRET}"])
    code = workdir / "stored"
    code.mkdir()
    (code / "train.py").write_bytes(stored_modules(modules_of(config))["train.py"])
    handed_over = JobSpec(config, JobOrigin.RERUN, source="original", code=code).to_json()

    def recorded_config(spec, _controls):
        with using_code(spec.code):
            return stored_values(spec.config)

    monkeypatch.setattr(detection, "_remembered", set())  # as in a new process
    monkeypatch.setattr(life_cycle, "controls_of_parent", lambda spec: None)
    monkeypatch.setattr(life_cycle, "run", recorded_config)
    assert life_cycle._run_handed_over(*handed_over)["notes"] == detection.HIDDEN


def test_a_signal_while_the_data_is_compared_says_how_to_continue(cli, monkeypatch):
    def interrupted(_workload, _run):
        raise Stopped(signal_number=signal.SIGTERM)

    monkeypatch.setattr(ConfiguredWorkload, "adopt", interrupted)
    stopped = cli("+experiment=digits")
    assert stopped.returncode == 128 + signal.SIGTERM
    assert "To continue, run the same command again" in stopped.stderr
