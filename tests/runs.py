"""Train, kill and inspect runs in the working folder."""

import signal
import subprocess
import sys

import orchestrator
from orchestrator.store.tracking.connection import open_store

# The real command, which signals itself once it has trained past a step and a checkpoint is on disk.
_SIGNALS_ITSELF = """
import os, sys
from orchestrator.cli.main import main
from orchestrator.store.checkpoints.folder import Checkpoints
from orchestrator.engine.progress import Progress

step, number = int(sys.argv.pop(1)), int(sys.argv.pop(1))
raise_if_failed = Checkpoints.raise_if_failed

def signal_when_past(self):
    global step
    self.wait()
    if step and sys._getframe(1).f_locals["progress"].step >= step and self._steps_on_disk():
        step = None
        os.kill(os.getpid(), number)
    raise_if_failed(self)

Checkpoints.raise_if_failed = signal_when_past
main()
"""


def interrupted(arguments, at_step, by=signal.SIGKILL):
    """Run the command in a new process, which gets the signal once it is in Python at or past `at_step`."""
    command = [sys.executable, "-c", _SIGNALS_ITSELF, str(at_step), str(int(by)), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600, check=False)
    assert done.returncode == (-by if by == signal.SIGKILL else 128 + by), done.stderr
    return done


def run_info(run_id, uri=None):
    return open_store(uri).get_run(run_id)


def curve(run_id, key, uri=None):
    return sorted(
        (point.step, point.value) for point in open_store(uri).client.get_metric_history(run_id, key)
    )


def curves(run_id, uri=None):
    """Every curve that does not measure the machine."""
    keys = [
        key
        for key in run_info(run_id, uri).metrics
        if not key.startswith(("time/", "throughput/", "system/"))
    ]
    return {key: curve(run_id, key, uri) for key in keys}


def run_ids(uri=None):
    client = open_store(uri).client
    return [
        run.info.run_id
        for run in client.search_runs([found.experiment_id for found in client.search_experiments()])
    ]


def assert_same_run(result, reference, uri=None, reference_uri=None):
    assert result.id != reference.id
    assert result.weights_sha256 == reference.weights_sha256
    assert curves(result.id, uri) == curves(reference.id, reference_uri or uri)
    assert run_info(result.id, uri).status == "FINISHED"


def assert_resumes_exactly(overrides, kill_at_step=17):
    """SIGKILL the command, run it again here, and compare it with a run that was never interrupted.

    Returns the resumed run's result. The run must be longer than `kill_at_step`.
    """
    overrides = ["checkpoint.every_steps=7", "trainer.log_every=3", *overrides]
    before = set(run_ids())
    interrupted(overrides, kill_at_step)
    (killed,) = set(run_ids()) - before
    resumed = orchestrator.train(overrides)
    assert resumed.id == killed
    assert run_info(killed).tags["resumed_at_steps"] != "[0]"
    assert_same_run(resumed, orchestrator.train([*overrides, "resume=never", "checkpoint.every_steps=null"]))
    return resumed


# 240 training rows: 8 steps an epoch, the last of them short.
SMALL = ["+experiment=digits", "data.limit=300", "trainer.epochs=2"]
