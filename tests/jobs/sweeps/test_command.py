"""The `-m` and `resume` commands on real Ray and MLflow. The trials are made up, which spares TensorFlow's
start; test_training.py has real ones."""

import os
import re
import signal
from pathlib import Path

import pytest

from orchestrator.config.compose import compose
from orchestrator.config.user_code import code_root, import_object
from orchestrator.data.prepare import prepare
from orchestrator.engine.callbacks.pruning import PruningReport
from orchestrator.errors import RunFailed, Stopped
from orchestrator.inference.model_files import PREPROCESSOR
from orchestrator.jobs.sweeps import job
from orchestrator.jobs.sweeps.record import FOLDER, SweepRecord
from orchestrator.runs.result import RunResult
from orchestrator.runtime.cluster.connection import connect
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run
from orchestrator.store.tracking.recorder import Recorder

SWEEP = ["-m", "+experiment=digits", "device=cpu", "trainer.epochs=3", "search.parallel=1"]


@pytest.fixture(scope="module", autouse=True)
def _one_ray():
    with connect(cores=1):
        yield


@pytest.fixture(autouse=True)
def _made_up_trials(monkeypatch, workdir):
    """Accuracy falls with the seed. A file named for a seed says what happens to its trial."""
    driver = os.getpid()

    def run_trial(order, link):
        seed, fate = order.config.seed, Path(f"fate{order.config.seed}")
        with open("starts", "a") as starts:
            print(seed, file=starts)
        if order.config.init_from:
            print("from", order.config.init_from, "by", *order.overrides)
        happens = fate.read_text() if fate.exists() else ""
        if happens.endswith("once"):
            fate.unlink()
        if order.config.hooks:
            with code_root(order.code):
                print(import_object(order.config.hooks[0])())
        for step in range(1, order.config.trainer.epochs + 1):
            scores = {"val/accuracy": 0.5 + step / 100 - seed / 1000, "val/loss": 1 - seed / 100}
            if pruned := link.ask(PruningReport(step, 3, scores, "val/accuracy", True)):
                break
            if happens.startswith("die"):
                os._exit(1)
            if happens.startswith("diverge"):
                raise RunFailed("The loss stopped being finite.")
            if happens.startswith("ctrl-c"):
                os.kill(driver, signal.SIGINT)
                assert link.stop.wait(30)
                raise Stopped
        stopped_by = "pruning" if pruned else None
        return RunResult(f"run{seed}", "", scores, step, "val/accuracy", True, step, 0.0, "", stopped_by)

    monkeypatch.setattr(job, "warm_up", lambda folder, *_: os.chdir(folder))
    monkeypatch.setattr(job, "run_trial", run_trial)
    # A stopped command waits only briefly for MLflow, and this process outlives it.
    monkeypatch.setattr("orchestrator.store.tracking.recorder._WAIT_WHEN_STOPPED_S", 120)


def starts():
    return [int(seed) for seed in Path("starts").read_text().split()]


def last_sweep():
    store = open_store()
    run = find_run(store, "last")
    return run, SweepRecord(fetch(store, run, FOLDER)).trials()


def test_a_failed_trial_stops_no_other_never_ranks_best_and_can_be_tried_again(cli):
    Path("fate0").write_text("diverge once")
    done = cli(*SWEEP, "seed=0,1,2")
    assert done.returncode == 1
    assert done.stderr.index("stopped being finite") < done.stderr.index("Trial 1 (seed=1) finished")
    assert [line.split()[0] for line in done.stdout.splitlines()[1:4]] == ["1", "2", "0"]
    assert not re.search(" $", done.stdout, re.MULTILINE)
    assert last_sweep()[0].tags[tags.BEST_TRIAL] == "run1"
    assert cli("resume", "last", "search.retry_failed=true").returncode == 0
    assert starts() == [0, 1, 2, 0]
    assert last_sweep()[0].tags[tags.BEST_TRIAL] == "run0"


def test_a_lost_trial_is_retried_until_it_makes_no_progress(cli):
    Path("fate0").write_text("die once")
    Path("fate1").write_text("die")
    assert cli(*SWEEP, "seed=0,1", "search.retries=1").returncode == 1
    assert starts() == [0, 0, 1, 1]
    first, second = last_sweep()[1]
    assert (first.state, [step for step, _ in first.evaluations]) == ("finished", [1, 2, 3])
    assert "lost 2 times" in second.error


def test_after_ctrl_c_the_same_command_continues_the_sweep_and_then_starts_anew(cli):
    Path("fate1").write_text("ctrl-c once")
    stopped = cli(*SWEEP, "seed=0,1,2")
    assert (stopped.returncode, last_sweep()[0].status) == (130, "KILLED")
    assert "resume digits-sweep-1" in stopped.stderr
    assert "Continuing the sweep digits-sweep-1: 1 of 3" in cli(*SWEEP, "seed=0,1,2").stderr
    assert starts() == [0, 1, 1, 2]
    assert "Starting anew: digits-sweep-1 is the same sweep" in cli(*SWEEP, "seed=0,1,2").stderr
    assert last_sweep()[0].name == "digits-sweep-2"


def test_resume_runs_only_new_values_and_refuses_another_sweep(cli):
    cli(*SWEEP, "seed=0,1")
    cli("resume", "last", "seed=2", "trainer.batch_size=32,64")
    assert sorted(starts()) == [0, 0, 1, 1, 2, 2]
    refused = cli("resume", "last", "trainer.epochs=5")
    assert refused.returncode == 2
    assert "trainer.epochs (3 to 5)" in refused.stderr
    assert last_sweep()[0].status == "FINISHED"


@pytest.mark.slow
def test_init_from_last_stays_the_run_that_it_was_when_the_sweep_started(cli):
    def add_run():
        with Recorder.create(open_store(), "digits", None, {}) as recorder:
            prepare(compose(["+experiment=digits"]).data).preprocessor.save(recorder.files / PREPROCESSOR)
        return recorder.id

    def sources(done):
        return re.findall(r"\] from (\w+) by .* init_from=\1 ", done.stderr)

    first, command = add_run(), [*SWEEP, "seed=0,1", "init_from=last"]
    Path("fate1").write_text("ctrl-c once")
    assert sources(cli(*command)) == [first, first]
    add_run()
    assert sources(cli(*command)) == [first]
    assert sources(cli("resume", "digits-sweep-2", "seed=2")) == [first]
    assert "name or id" in cli("resume", "digits-sweep-2", "init_from=best,null").stderr
    newest = add_run()
    assert sources(cli(*command)) == [newest, newest]


def test_a_stopped_sweep_that_never_resumes_is_not_told_to_repeat_its_command(cli):
    Path("fate0").write_text("ctrl-c")
    assert "To continue: python -m orchestrator resume" in cli(*SWEEP, "seed=0,1", "resume=never").stderr


def test_asha_marks_pruned_trials_and_keeps_its_history_for_more_trials(cli):
    assert cli(*SWEEP, "search=asha", "search.trials=4", "seed=range(0,99)").returncode == 0
    before = last_sweep()[1]
    assert cli("resume", "last", "search.trials=9").returncode == 0
    after = last_sweep()[1]
    assert after[:4] == before
    assert len(set(starts())) == len(starts()) == 9
    assert {trial.state for trial in after} == {"finished", "pruned"}


def test_another_metric_ranks_the_trials_and_an_unknown_one_ends_the_sweep_at_once(cli):
    assert "best  val/loss 0.9900 with seed=1" in cli(*SWEEP, "seed=0,1", "search.metric=loss").stdout
    refused = cli(*SWEEP, "seed=5,6", "search.metric=val/acuracy")
    assert (refused.returncode, starts()) == (2, [0, 1, 5])
    assert "Did you mean val/accuracy?" in refused.stderr


def test_all_trials_use_one_snapshot_of_the_users_code(cli):
    edits_itself = "open('mine.py', 'w').write('def hook(): return \"edited\"')"
    Path("mine.py").write_text(f"def hook():\n    {edits_itself}\n    return 'as it was'")
    printed = cli(*SWEEP, "seed=0,1", "hooks=[mine.hook]").stderr + cli("resume", "last", "seed=2").stderr
    assert printed.count("] as it was") == 3


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["model.dropout=0.1,1.5"], "in the trial dropout=1.5"),
        (["search=tpe", "model.dropout=interval(0,2)"], "model.dropout=2.0"),
        (["search=asha", "search.metric=test/accuracy"], "prunes at evaluations"),
        (["init_from=last"], "There are no runs"),
        (["init_from=last,best"], "both last and best"),
        (["device=gpu"], "needs a GPU"),
        (["device.threads=9999"], "No machine can give"),
        (["ray.address=auto"], "needs a tracking server"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_is_written(cli, workdir, monkeypatch, overrides, words):
    monkeypatch.setattr("orchestrator.runtime.devices.discovery.all_cards", list)
    monkeypatch.setattr("orchestrator.runtime.devices.discovery.visible_gpus", list)
    refused = cli(*SWEEP, *overrides)
    assert refused.returncode == 2
    assert words in refused.stderr
    assert not list(workdir.iterdir())
