"""Closed pipes, hang-ups and schedulers' signals lose no work, and no key is ignored in silence."""

import os
import signal
import subprocess
import sys

import pytest

import orchestrator
from orchestrator.config.compose import compose
from orchestrator.errors import Stopped, UserError
from orchestrator.runtime.signals.stop import Stop
from orchestrator.store.checkpoints.file import read_checkpoint
from tests.runs import SMALL, run_ids, run_info
from tests.samples import OVERRIDES, write_samples


@pytest.mark.slow
def test_a_run_whose_reader_has_gone_finishes_even_if_a_hook_prints(workdir):
    (workdir / "talker.py").write_text(
        "def talk(evaluation):\n    print('step', evaluation.step, flush=True)\n"
    )
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "orchestrator", *SMALL, "hooks=[talker.talk]"]
    assert subprocess.run(command, stdout=writing, stderr=writing, check=False).returncode == 0
    assert [run_info(found).status for found in run_ids()] == ["FINISHED"]


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_a_warning_signal_asks_for_a_save_which_a_following_sigterm_does_not_cut_short(name, monkeypatch):
    monkeypatch.setattr("orchestrator.runtime.signals.stop._ECHO_S", -1)
    number = getattr(signal, name)
    previous = signal.signal(number, signal.SIG_DFL)
    with Stop() as stop, stop.deferred():
        assert signal.getsignal(number) != signal.SIG_DFL
        signal.raise_signal(number)
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(Stopped) as stopped:
            stop.raise_if_requested()
    signal.signal(number, previous)
    assert stopped.value.exit_status == 128 + number


def test_under_nohup_a_hang_up_is_still_ignored():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with Stop() as stop:
        signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, previous)
    assert not stop.requested


def test_hydras_output_folders_are_said_to_have_no_effect(workdir, capsys):
    (workdir / "conf/experiment").mkdir(parents=True)
    (workdir / "conf/experiment/mine.yaml").write_text(
        "# @package _global_\nhydra:\n  sweep:\n    subdir: a\n"
    )
    compose(["+experiment=mine", "hydra.run.dir=out"])
    said = capsys.readouterr().err
    assert "hydra.run.dir has no effect here" in said
    assert "hydra.sweep.subdir has no effect here" in said
    assert "tracking.uri" in said


@pytest.mark.parametrize("override", ["+hydra.job.env_set.A=1", "hydra.mode=MULTIRUN"])
def test_a_hydra_key_that_would_change_the_run_is_refused(workdir, override):
    with pytest.raises(UserError, match=r"hydra\.\S+ is not supported"):
        compose([override])


def test_a_single_run_says_that_search_keys_do_not_apply(workdir, capsys):
    orchestrator.train([*SMALL, "search.metric=val/loss"])
    assert "warning: training one run, on which search.metric has no effect" in capsys.readouterr().err


@pytest.mark.slow
def test_init_from_another_task_learns_its_calibration_anew(workdir, capsys):
    write_samples(workdir)
    scores = ["data.target=price", "data.target_kind=number"]
    orchestrator.train([*OVERRIDES["pairs"], "trainer.max_steps=1", "run_name=pairs"])
    result = orchestrator.train([*OVERRIDES["similarity"], *scores, "trainer.max_steps=1", "init_from=pairs"])
    assert "The calibration of pairs belongs to another task" in capsys.readouterr().err
    checkpoint = read_checkpoint(
        next(workdir.glob(f".orchestrator/runs/{result.id}/files/checkpoints/*.npz"))
    )
    assert checkpoint.arrays["model/calibration"] == pytest.approx([3.4, -1.7], abs=0.05)


def test_init_from_weights_that_took_other_pixels_is_warned_of(workdir, capsys):
    tiny = [*SMALL, "trainer.max_steps=1", "model.hidden=[4]"]
    orchestrator.train([*tiny, "run_name=first"])
    orchestrator.train([*tiny, "init_from=first", "task.scale_images=false"])
    assert "first had image as 0 to 1, and this run has it as 0 to 255" in capsys.readouterr().err
