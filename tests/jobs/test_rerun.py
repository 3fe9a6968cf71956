"""`rerun` of a config's run: what it takes from the record, what it says, and what it refuses."""

import json
from pathlib import Path

import pytest

import orchestrator
from orchestrator.config.compose import compose
from orchestrator.engine.cadence import Cadence, Segment
from orchestrator.jobs.run import run as run_job
from orchestrator.jobs.spec import JobSpec
from orchestrator.jobs.supervision import Controls
from orchestrator.runs import provenance
from orchestrator.runs.result import RunResult
from orchestrator.store.checkpoints.folder import Checkpoints
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run
from orchestrator.store.tracking.recorder import Recorder
from tests.runs import SMALL, assert_same_run, run_ids
from tests.samples import write_csv

OWN = [*SMALL, "model._target_=mine.Net", "trainer.log_every=3", "checkpoint.every_steps=5"]
TABLE = ["+experiment=regression", "data.path=rows.csv", "data.target=price", "trainer.epochs=1"]


def named(reference):
    return RunResult.of(find_run(open_store(), reference))


def assert_repeats(cli, original):
    """By the command's word, and by a comparison of our own."""
    done = cli("rerun", original.id)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"is bit-identical to {original.name}" in done.stdout
    assert_same_run(named("last"), original)
    return done


def write_prices(name, wrong_row=None):
    rows = [{"size": row, "price": 3 * row + 500 * (row == wrong_row)} for row in range(200)]
    write_csv(name, rows)


def test_a_run_is_repeated_with_its_stored_code_as_a_linked_run(project, cli):
    original = orchestrator.train(OWN)
    source = Path("mine.py")
    source.write_text(source.read_text().replace("Dropout(0.2)", "Dropout(0.6)"))
    assert_repeats(cli, original)
    rerun = find_run(open_store(), "last")
    assert (rerun.tags["rerun_of"], rerun.tags["rerun_outcome"]) == (original.id, "bit-identical")


def test_changed_data_and_versions_are_named_with_the_first_step_that_differs(workdir, cli, monkeypatch):
    write_prices("rows.csv")
    original = orchestrator.train([*TABLE, "trainer.log_every=1"])
    write_prices("rows.csv", wrong_row=50)
    monkeypatch.setitem(provenance.library_versions(), "numpy", "9.9")
    done = cli("rerun", "last", "--json")
    (found,) = json.loads(done.stdout)["reruns"]
    assert (done.returncode, found["identical"], found["same_weights"]) == (3, False, False)
    store = open_store()
    curves = store.curves([store.get_run(original.id), store.get_run(found["id"])], "train/loss").values()
    step = next(old.step for old, new in zip(*curves, strict=True) if old.value != new.value)
    assert found["first_difference"]["step"] == step
    data, version = found["changes"]
    assert data.startswith("the data has changed") and version.endswith("and is 9.9")


@pytest.mark.slow
def test_moved_data_is_found_by_an_override_and_other_changes_are_refused(workdir, cli):
    write_prices("rows.csv")
    original = orchestrator.train(TABLE)
    Path("rows.csv").rename("moved.csv")
    assert cli("rerun", "last").returncode == 2
    for change in ("seed=1", "trainer.epochs=2", "trainer.log_every=2"):
        done = cli("rerun", "last", "data.path=moved.csv", change)
        assert done.returncode == 2 and change.partition("=")[0] in done.stderr
    assert run_ids() == [original.id]
    assert cli("rerun", "last", "data.path=moved.csv").returncode == 0


@pytest.mark.slow
def test_an_input_that_no_run_stores_gives_another_status_and_no_false_cause(project, cli, monkeypatch):
    Path("noise.py").write_text(
        "import os\n\ndef add(batch, generator):\n"
        "    return batch | {'image': batch['image'] + float(os.environ['NOISE'])}"
    )
    monkeypatch.setenv("NOISE", "0.5")
    orchestrator.train([*OWN, "data.batch_transform=noise.add"])
    monkeypatch.setenv("NOISE", "-0.5")
    done = cli("rerun", "last")
    assert done.returncode == 3 and "bit-identical" not in done.stdout
    assert "first at step 3" in done.stdout and "Nothing differs in what the two recorded" in done.stdout


@pytest.mark.slow
def test_every_leg_is_repeated_even_by_a_rerun_that_is_stopped(project, cli, stop_early, monkeypatch):
    stop_early([*OWN, "trainer.log_every=5"], step=5)
    assert "has not finished" in cli("rerun", "last").stderr
    # In mid-run to 24 steps, with its time up at step 10; then to the end; then to 32 steps.
    with monkeypatch.context() as patch:
        patch.setattr(Cadence, "steps_for_call", lambda _, until_due, most: 1)
        answers = iter([False] * 5 + [True])
        patch.setattr(Cadence, "is_out_of_time", lambda _: next(answers))
        assert cli("resume", "last", "trainer.epochs=3").returncode == 0
    assert cli("resume", "last").returncode == cli("resume", "last", "trainer.epochs=4").returncode == 0
    original, save, stops = named("last"), Checkpoints.save, [11, 24]
    legs = json.loads(find_run(open_store(), "last").tags["orchestrator.legs"])
    assert legs == [[5, 16, None], [11, 24, "time"], [24, 24, None]]

    def save_then_leave(self, checkpoint):
        save(self, checkpoint)
        if stops and checkpoint.step == stops[0]:
            del stops[0]
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoints, "save", save_then_leave)
    assert cli("rerun", "last").returncode == cli("resume", "last").returncode == 130
    assert_repeats(cli, original)
    assert len(run_ids()) == 2


@pytest.mark.slow
def test_a_pruned_trial_is_repeated_to_the_step_where_it_was_pruned(project, cli):
    parent = orchestrator.train([*OWN, "trainer.epochs=1"])
    spec = JobSpec(compose(OWN), parent=parent.id, name="trial", overrides=OWN)
    trial = run_job(spec, Controls(prune=lambda report: True))
    assert (trial.steps, trial.stopped_by) == (8, "pruning")
    assert_repeats(cli, trial)


@pytest.mark.slow
def test_a_replaced_member_of_a_population_is_repeated_to_its_last_pause(workdir, cli):
    overrides = [*SMALL, "trainer.log_every=3", "search=pbt"]
    replaced = (Segment(8, pauses=True, stopped_by="pruning"),)
    with Recorder.create(open_store(), "digits", None, {}) as parent:
        member = run_job(JobSpec(compose(overrides), parent=parent.id, name="member", schedule=replaced))
    assert (member.steps, member.stopped_by) == (8, "pruning")
    assert "is bit-identical to member" in cli("rerun", member.id).stdout


@pytest.mark.slow
def test_a_fork_and_a_run_from_other_weights_start_where_they_started(project, cli):
    orchestrator.train(OWN)
    tuned = orchestrator.train([*OWN, "init_from=last", "trainer.epochs=1"])
    assert cli("fork", "digits-1", "--checkpoint", "10", "optimizer.learning_rate=0.01").returncode == 0
    fork = named("last")
    assert_repeats(cli, tuned)
    assert_repeats(cli, fork)
    assert cli("clean", "--yes").returncode == 0
    assert "no longer has its checkpoint of step 10" in cli("rerun", fork.id).stderr


@pytest.mark.slow
def test_a_run_that_diverged_is_identical_if_it_diverges_alike(workdir, cli):
    assert cli(*SMALL, "optimizer=sgd", "optimizer.learning_rate=1e12").returncode == 1
    done = cli("rerun", "last")
    assert done.returncode == 0 and "a divergence at step" in done.stdout


@pytest.mark.slow
def test_each_fold_is_repeated(workdir, cli):
    write_prices("rows.csv")
    parent = orchestrator.train([*TABLE, "data.folds=2"])
    for reference in (parent.id, "last"):  # which is then the rerun of one fold
        done = cli("rerun", reference)
        assert (done.returncode, done.stdout.count("is bit-identical to regression-1-fold-")) == (0, 2)
    assert named("best").id == parent.id
