"""The life cycle, against a workload that counts to six and needs no TensorFlow."""

import json
from pathlib import Path

import pytest

from orchestrator.config.compose import compose
from orchestrator.config.identity import identify
from orchestrator.engine.cadence import Segment
from orchestrator.engine.callbacks.pruning import PruningReport
from orchestrator.engine.progress import Progress
from orchestrator.errors import Stopped
from orchestrator.files import write_atomically
from orchestrator.jobs.pieces import Waiting
from orchestrator.jobs.run import run
from orchestrator.jobs.spec import JobSpec
from orchestrator.jobs.supervision import Controls
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.workloads import registry
from orchestrator.workloads.base import UNSEEN_DATA, Workload
from orchestrator.workloads.features import Feature, Support
from tests.runs import curve, run_ids, run_info


class Counting(Workload):
    """It is stopped at the step that the file `stop` names."""

    support = Support("a count", frozenset({Feature.RESUME, Feature.RERUN, Feature.RUN_TIME}))

    @staticmethod
    def handles(program):
        return program == "count.py"

    def prepare(self, setup):
        return identify(setup.config, UNSEEN_DATA)

    def train(self, run, prune):
        self.run = run
        saved = run.recorder.files / "step"
        with run.checking():
            step = int(saved.read_text()) if saved.exists() else 0
        self.progress = progress = Progress(step, total_steps=6, reviewed_step=step)
        run.note_continuation(step, "")
        with run.cadence.running(progress):
            while not progress.finished:
                if Path("stop").exists() and Path("stop").read_text() == str(progress.step):
                    Path("stop").unlink()
                    raise Stopped
                run.cadence.raise_if_stopping(progress)
                progress.step = progress.reviewed_step = progress.step + 1
                scores = {"count": run.config.seed % 1000 + progress.step}
                run.recorder.log_metrics(progress.step, scores)
                write_atomically(saved, str(progress.step))
                if prune and prune(PruningReport(progress.step, 6, scores, "count", True)):
                    progress.stopped_by = "pruning"
                if run.cadence.is_out_of_time():
                    progress.stopped_by = "time"

    def store_model(self):
        return self.run.finish(self.progress, {tags.MAIN_METRIC: "count", tags.WEIGHTS_SHA256: ""})


@pytest.fixture(autouse=True)
def _registered(workdir, monkeypatch):
    monkeypatch.setattr(registry, "WORKLOADS", [Counting, *registry.WORKLOADS])
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    Path("count.py").write_text("")


@pytest.fixture
def trial():
    with Recorder.create(open_store(), "counts", None, {}) as parent:
        return {"config": compose(["script.path=count.py"]), "parent": parent.id, "name": "first"}


@pytest.mark.parametrize("again", [["run", "count.py"], ["resume", "last"]])
def test_a_stopped_run_goes_on_with_its_seed_and_can_be_repeated(cli, again):
    Path("stop").write_text("2")
    stopped = cli("run", "count.py")
    assert stopped.returncode == 130
    assert "To continue, run the same command again, or: python -m orchestrator resume" in stopped.stderr

    assert "after 6 steps" in cli(*again).stdout
    (run_id,) = run_ids()
    counts = [count for _, count in curve(run_id, "count")]
    assert [count - counts[0] for count in counts] == list(range(6))
    assert json.loads(run_info(run_id).tags[tags.RESUMED_AT]) == [2]
    assert "has finished" in cli("resume", "last").stderr

    assert "is bit-identical" in cli("rerun", "last").stdout
    assert find_run(open_store(), "last").tags[tags.RERUN_OF] == run_id
    assert cli("run", "count.py").returncode == 0
    assert len(run_ids()) == 3


def test_what_a_workload_does_not_declare_is_refused(cli):
    assert cli("run", "trainer.max_minutes=1e-9", "count.py").returncode == 0
    for command, feature in (
        (["fork", "last"], Feature.FORK),
        (["diagnose", "last"], Feature.DIAGNOSE),
        (["rerun", "last"], Feature.TIMED_RERUN),
        (["resume", "last", "trainer.max_minutes=5"], Feature.MORE_TIME),
        (["run", "device.workers=2", "count.py"], Feature.WORKERS),
        (["run", "-m", "seed=1,2", "count.py"], Feature.SWEEP),
    ):
        done = cli(*command)
        assert done.returncode == 2
        assert f"{feature} is not possible for a count" in done.stderr
    assert len(run_ids()) == 1


def test_a_program_need_not_be_python_but_some_workload_must_handle_it(cli, monkeypatch):
    Path("count.toml").write_text("up-to = 6")
    refused = cli("run", "count.toml")
    assert (refused.returncode, "no kind of program" in refused.stderr) == (2, True)

    monkeypatch.setattr(Counting, "handles", staticmethod(lambda program: program == "count.toml"))
    assert cli("run", "count.toml").returncode == 0
    assert "need a Python script" in cli("run", "script.set.N=1", "count.toml").stderr


def test_a_pruned_trial_gives_its_result_again_and_is_repeated_to_that_step(cli, trial):
    result = run(JobSpec(**trial), Controls(prune=lambda report: report.step == 3))
    assert (result.steps, result.stopped_by) == (3, "pruning")
    assert run(JobSpec(**trial)).id == result.id
    assert "3 points on the curves" in cli("rerun", result.id).stdout


def test_a_pause_in_the_schedule_is_no_resume(trial):
    with pytest.raises(Waiting) as paused:
        run(JobSpec(**trial, schedule=[Segment(2, pauses=True)]))
    assert run_info(paused.value.run_id).status == "SCHEDULED"

    result = run(JobSpec(**trial, schedule=[Segment(4, pauses=True, stopped_by="pruning")]))

    assert (result.id, result.steps, result.stopped_by) == (paused.value.run_id, 4, "pruning")
    assert tags.RESUMED_AT not in run_info(result.id).tags
