import json
import signal

import pytest

import orchestrator
from orchestrator.engine.evaluation import Scorer
from orchestrator.errors import Stopped, UserError
from orchestrator.runs.result import can_continue
from orchestrator.store import migrations
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run
from orchestrator.store.tracking.recorder import Recorder
from tests.runs import (
    SMALL,
    assert_resumes_exactly,
    assert_same_run,
    curve,
    curves,
    interrupted,
    run_ids,
    run_info,
)

NET = [*SMALL, "model._target_=mine.Net", "trainer.epochs=4", "schedule.warmup_steps=5"]
QUICK = [*SMALL, "model.hidden=[8]", "checkpoint.every_steps=3", "trainer.log_every=2"]


def checkpoint_files(project, run_id):
    return sorted(project.glob(f".orchestrator/runs/{run_id}/files/checkpoints/*.npz"))


def test_a_subclassed_model_killed_in_mid_epoch_resumes_bit_for_bit_in_a_used_process(project):
    orchestrator.train([*SMALL, "model=cnn", "trainer.max_steps=1"])
    assert_resumes_exactly([*NET, "data.batch_transform=mine.shake"])


@pytest.mark.slow
def test_a_task_with_two_optimizers_resumes_bit_for_bit(project):
    result = assert_resumes_exactly([*SMALL, "task._target_=mine.TwoPlayers", "trainer.epochs=3"])
    assert "train/forger_loss" in result.metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        ["trainer.jit=true"],
        ["trainer.accumulate=2", "trainer.precision=mixed_float16"],
        ["optimizer=sgd", "model=cnn", "model._target_=orchestrator.models.cnn.cnn"],
    ],
)
def test_other_ways_to_step_resume_bit_for_bit(project, more):
    assert_resumes_exactly([*NET, *more])


def test_patience_the_plateau_and_a_hooks_state_survive_a_resume(project, stop_early):
    overrides = [
        *QUICK,
        "schedule=plateau",
        "schedule.patience=1",
        "optimizer.learning_rate=0.3",
        "trainer.eval_every=2",
        "hooks=[mine.count_and_stop]",
    ]
    stop_early(overrides, step=6)
    resumed = orchestrator.train(overrides)
    assert (resumed.steps, resumed.stopped_by) == (10, "hook")
    assert_same_run(resumed, orchestrator.train(overrides))
    assert len(list(project.glob(f"mlruns/*/{resumed.id}/artifacts/pictures/*.png"))) == 5


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_marks_the_run_and_says_how_to_continue(workdir, cli, number):
    overrides = [*QUICK, "checkpoint.every_steps=4"]
    stopped = interrupted(overrides, at_step=6, by=number)
    (run_id,) = run_ids()
    assert f"resume {run_id[:12]}" in stopped.stderr
    assert "Traceback" not in stopped.stderr
    assert run_info(run_id).status == "KILLED"
    assert "from step 6 of 16" in cli("resume", run_id[:12]).stderr
    assert run_info(run_id).tags["weights_sha256"] == orchestrator.train(overrides).weights_sha256


def test_a_stop_during_evaluation_changes_nothing_even_for_a_model_that_samples(project, monkeypatch, capsys):
    overrides = [*SMALL, "model._target_=mine.Sampling"]
    gather = Scorer.gathered

    def stopped(self, results):
        gather(self, results)
        raise Stopped

    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Scorer, "gathered", stopped)
        orchestrator.train(overrides)
    resumed = orchestrator.train(overrides)
    said = capsys.readouterr().err
    assert "from step 8 of 16" in said
    assert "loss nan" not in said
    assert_same_run(resumed, orchestrator.train(overrides))


@pytest.mark.slow
def test_a_crash_before_the_index_of_the_last_checkpoint_is_mended(workdir, cli, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("orchestrator.store.checkpoints.folder.write_versioned", lambda *_: 1 / 0)
        orchestrator.train([*SMALL, "trainer.max_steps=2"])
    assert orchestrator.train([*SMALL, "trainer.max_steps=2"]).id == run_ids()[-1]
    assert cli("evaluate", "last").returncode == 0


@pytest.mark.slow
def test_a_refused_fork_leaves_no_run_and_a_fork_may_change_dropout(workdir, cli):
    parent = orchestrator.train([*SMALL, "trainer.epochs=1"])
    assert "Raise trainer.epochs" in cli("fork", "last").stderr
    assert run_ids() == [parent.id]
    forked = cli(
        "fork",
        "last",
        "trainer.max_steps=9",
        "trainer.epochs=2",
        "model.dropout=0",
        "optimizer.amsgrad=true",
        "optimizer.learning_rate=0",
    )
    assert "starts with no state" in forked.stderr
    assert run_info(run_ids()[0]).tags["weights_sha256"] == parent.weights_sha256


@pytest.mark.parametrize("damage", ["cut", "flipped", "best"])
def test_a_damaged_checkpoint_is_passed_over_with_a_warning(workdir, stop_early, capsys, damage):
    files = checkpoint_files(workdir, stop_early(QUICK, step=12))
    assert [int(file.stem[5:]) for file in files][-3:] == [8, 9, 12]
    victim = next(file for file in files if file.stem.endswith("08" if damage == "best" else "12"))
    content = bytearray(victim.read_bytes())
    content[len(content) // 2] ^= 1
    victim.write_bytes(content[:100] if damage == "cut" else content)
    resumed = orchestrator.train(QUICK)
    assert "does not match its checksum" in capsys.readouterr().err
    assert resumed.weights_sha256 == orchestrator.train(QUICK).weights_sha256


def test_extending_a_finished_run_gives_the_longer_run(workdir, cli):
    constant = [*QUICK, "schedule=constant"]
    short = orchestrator.train(constant)
    assert "has finished" in cli("resume", "last").stderr
    assert "can only be made longer" in cli("resume", "last", "trainer.epochs=1").stderr
    extended = cli("resume", short.name, "trainer.epochs=3", "checkpoint.keep=1")
    assert "from 16 to 24 steps" in extended.stderr
    long = orchestrator.train([*constant, "trainer.epochs=3"])
    run = run_info(short.id)
    assert (run.status, run.tags["weights_sha256"]) == ("FINISHED", long.weights_sha256)
    first_test_scores = {key: [(16, short.metrics[key])] for key in ("test/loss", "test/accuracy")}
    assert curves(short.id) == {
        key: first_test_scores.get(key, []) + points for key, points in curves(long.id).items()
    }
    assert (run.params["trainer.epochs"], run.tags["changed.trainer.epochs"]) == ("2", "3")


def test_a_change_that_makes_another_run_is_refused_and_fork_takes_it(workdir, cli, stop_early):
    parent = stop_early([*QUICK, "schedule=constant"])
    refused = cli("resume", "last", "optimizer.learning_rate=0.5", "seed=3")
    assert refused.returncode == 2
    assert all(word in refused.stderr for word in ("optimizer.learning_rate", "seed", "fork"))
    assert cli("fork", parent).returncode == 0
    unchanged = run_info(run_ids()[0])
    assert cli("fork", parent, "optimizer=sgd", "optimizer.learning_rate=0.5").returncode == 0
    forked = run_info(run_ids()[0])
    assert (forked.tags["forked_from"], forked.tags["forked_at_step"]) == (parent, "9")
    assert curve(forked.id, "train/learning_rate")[0] == (10, 0.5)
    assert orchestrator.train([*QUICK, "schedule=constant"]).id == parent
    assert (
        unchanged.tags["weights_sha256"]
        == run_info(parent).tags["weights_sha256"]
        != forked.tags["weights_sha256"]
    )


@pytest.mark.slow
def test_a_new_run_names_the_one_that_it_resembles(project, stop_early, capsys):
    first = orchestrator.train([*QUICK, "trainer.epochs=1"])
    second = orchestrator.train([*QUICK, "trainer.epochs=1"])
    assert f"has finished as {first.name}" in capsys.readouterr().err
    unfinished = stop_early(QUICK)
    assert f"resume {second.name} trainer.epochs=2" in capsys.readouterr().err
    assert orchestrator.train([*QUICK, "resume=never"]).id != unfinished
    assert orchestrator.train([*QUICK, "run_name=이름", "notes=왜", "trainer.log_every=4"]).id == unfinished
    assert run_info(unfinished).name == "이름"
    assert "왜" in run_info(unfinished).tags["mlflow.note.content"]


def test_changed_code_starts_anew_but_resume_goes_on_and_notes_it(project, cli, stop_early):
    overrides = [*SMALL, "model._target_=mine.Net", "checkpoint.every_steps=3", "trainer.log_every=2"]
    module = project / "mine.py"
    source = module.read_text()
    unfinished = stop_early(overrides, step=3)
    module.write_text(f"# only a comment\n{source}")
    stop_early(overrides, step=6)
    assert run_ids() == [unfinished]
    module.write_text(source.replace("width=16", "width=17"))
    assert "the code changed" in cli(*overrides).stderr
    refused = cli("resume", unfinished)
    assert refused.returncode == 2
    assert "float32 (64, 17), and was float32 (64, 16)" in refused.stderr
    assert (project / f".orchestrator/runs/{unfinished}/files/code/mine.py").read_text().count(
        "width=16"
    ) == 1
    assert run_info(unfinished).status == "KILLED"
    module.write_text(source.replace("Dropout(0.2)", "Dropout(0.3)"))
    graph = project / f".orchestrator/runs/{unfinished}/files/graph/graph.json"
    exported_at = graph.stat().st_mtime_ns
    assert "your code has changed" in cli("resume", unfinished).stderr
    assert run_info(unfinished).tags["code_changed_at_step"] == "6"
    assert graph.stat().st_mtime_ns > exported_at


def test_a_resume_that_cannot_keep_its_bits_says_so(workdir, stop_early, capsys):
    run_id = stop_early(QUICK)
    orchestrator.train([*QUICK, "trainer.accumulate=2"])
    assert "no longer bit-exact: micro_batches was 1 and is 2" in capsys.readouterr().err
    assert run_info(run_id).tags["not_bit_exact"].startswith("from step 9")


@pytest.mark.slow
def test_a_resumed_run_keeps_the_cpu_kernels_that_it_started_with(workdir, cli_process, monkeypatch):
    command = [*SMALL, "model=cnn", "checkpoint.every_steps=3"]
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    assert cli_process(*command).returncode == 0
    (whole,) = run_ids()
    interrupted(command, 6)
    (killed,) = set(run_ids()) - {whole}
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS")
    assert "bit-exact" not in cli_process(*command).stderr
    assert run_info(killed).tags["weights_sha256"] == run_info(whole).tags["weights_sha256"]


def test_a_checkpoint_of_a_newer_format_is_refused(workdir, stop_early, monkeypatch):

    with monkeypatch.context() as patch:
        patch.setattr(migrations, "CHECKPOINT", migrations.Format([*migrations.CHECKPOINT.steps, dict]))
        run_id = stop_early(QUICK)
    with pytest.raises(UserError, match=f"format version {migrations.CHECKPOINT.version + 1}"):
        orchestrator.train(QUICK)
    assert (
        json.loads(next(workdir.glob(f"mlruns/*/{run_id}/artifacts/checkpoints/index.json")).read_text())[
            "last"
        ]
        == 9
    )


@pytest.mark.parametrize("folds", [[], pytest.param(["data.folds=2"], marks=pytest.mark.slow)])
def test_a_command_that_is_cut_off_after_its_run_has_finished_starts_no_new_run(workdir, monkeypatch, folds):
    overrides, end = [*SMALL, "trainer.epochs=1", *folds], Recorder.end

    def end_then_leave(recorder, status, wait_s=None):
        end(recorder, status, wait_s)
        if recorder.name == "digits-1":
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Recorder, "end", end_then_leave)
        orchestrator.train(overrides)
    finished = find_run(open_store(), "digits-1")
    logged = curves(finished.id)
    result = orchestrator.train(overrides)
    assert (finished.status, result.id, curves(result.id)) == ("FINISHED", finished.id, logged)
    assert not can_continue(open_store(), run_info(result.id))
