"""Planted divergences in runs of a config. Each must get its cause, its layer and its rows."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from orchestrator.engine.postmortem.examination import examine
from orchestrator.engine.postmortem.replay import Replay
from orchestrator.workloads.configured import postmortem
from tests.runs import run_ids, run_info

FAULTS = Path(__file__).with_name("faults.py")
TABLE = ["+experiment=regression", "data.path=loans.csv", "data.target=risk", "trainer.batch_size=16"]
TABLE += ["data.validation_fraction=0", "schedule=constant", "trainer.jit=false"]
RAW = [*TABLE, "task.scale_numbers=false"]
STEEP = [*TABLE, "model._target_=faults.linear", "optimizer=sgd"]


@pytest.fixture
def diverge(workdir, cli, monkeypatch):
    """Trains on a table with some rows replaced, by their line. Gives the finding and standard error."""
    shutil.copy(FAULTS, workdir)

    def examine_and_change_no_checkpoint(*arguments):
        def checkpoints():
            return {path: path.read_bytes() for path in arguments[-1].glob("checkpoints/*")}

        before, finding = checkpoints(), examine(*arguments)
        assert checkpoints() == before
        return finding

    monkeypatch.setattr(postmortem, "examine", examine_and_change_no_checkpoint)

    def run(*overrides, lines=None):
        rows = np.random.default_rng(0).uniform(1, 2, (200, 4))
        text = ["debt,income,age,risk", *(",".join(f"{value:.3f}" for value in row) for row in rows)]
        for number, line in (lines or {}).items():
            text[number - 1] = line
        Path("loans.csv").write_text("\n".join(text) + "\n")
        done = cli("trainer.postmortem_seconds=3600", *overrides)
        assert done.returncode == 1, done.stderr
        assert "stopped being finite at step" in done.stderr
        finding = json.loads(cli("diagnose", "last", "--json").stdout)["findings"][0]
        assert finding["kind"] == "not_finite"
        return finding, done.stderr

    yield run
    sys.modules.pop("faults", None)


def verdict(finding):
    return finding["cause"], finding["layer"], finding["rows"]


def at_lines(*numbers):
    return [{"file": "loans.csv", "line": number} for number in numbers]


def planted_line(name):
    return next(
        at for at, line in enumerate(FAULTS.read_text().splitlines(), 1) if line.endswith(f"fault: {name}")
    )


def test_a_row_is_found_behind_batch_normalisation_and_a_mask_is_not_blamed(diverge, cli):
    finding, said = diverge(*RAW, "model._target_=faults.Loans", lines={120: "1.5,0,1.2,1.1"})
    assert verdict(finding) == ("rows", "ratio", at_lines(120))
    assert (finding["file"], finding["line"]) == ("faults.py", planted_line("ratio"))
    assert finding["values"] == [{"income": "0"}]
    assert finding["step"] == int(run_info(*run_ids()).tags["diverged_at_step"]) > 1
    for text in (said, cli("diagnose", "last").stdout):
        assert f'The loss became NaN at step {finding["step"]}, first in the output of layer "ratio".' in text
        assert "One row causes it: loans.csv, line 120 (income = 0)." in text
    assert "learning_rate" not in said
    assert "what to do: python -m orchestrator diagnose" in cli("resume", "last").stderr


@pytest.mark.parametrize("saving", ["checkpoint.every_seconds=null", "checkpoint.every_steps=1"])
def test_a_high_rate_is_shown_by_the_norm_and_blames_no_row(diverge, saving):
    finding, said = diverge(*STEEP, "optimizer.learning_rate=2", saving)
    assert (finding["cause"], finding["rows"]) == ("learning_rate", []), said
    assert "the gradient's norm grew from" in said


@pytest.mark.slow
def test_a_large_model_is_replayed_from_a_start_that_waits_on_disk(diverge, monkeypatch):
    monkeypatch.setattr("orchestrator.engine.state.LARGE_BYTES", 0)
    monkeypatch.setattr("orchestrator.engine.set_aside._LEAST_BYTES_ON_DISK", 0)
    finding, said = diverge(*RAW, "model._target_=faults.Loans", lines={120: "1.5,0,1.2,1.1"})
    assert verdict(finding) == ("rows", "ratio", at_lines(120)), said


@pytest.mark.slow
def test_an_overflow_in_half_precision_is_told_by_its_absence_in_float32(diverge):
    model = "model._target_=faults.scaled_squares"
    finding, said = diverge(*RAW, model, "trainer.precision=mixed_float16", lines={40: "1.5,1.2,300,1.1"})
    assert verdict(finding) == ("half_precision", "squares", at_lines(40)), said
    assert "trainer.precision=mixed_bfloat16" in said


@pytest.mark.slow
def test_the_loss_of_a_users_task_is_blamed_when_the_outputs_are_finite(diverge):
    task = ["task._target_=faults.Drifting", "trainer.epochs=100"]
    finding, said = diverge(*TABLE, "model._target_=faults.linear", "optimizer.learning_rate=0.05", *task)
    assert verdict(finding) == ("loss", None, []), said
    assert f"It comes from a logarithm in faults.py:{planted_line('log')} (measure)." in said


@pytest.mark.slow
def test_a_gradient_that_is_not_finite_is_found_a_step_before_the_loss(diverge):
    finding, said = diverge(*RAW, "model._target_=faults.lengths", lines={120: "0,0,0,1.1"})
    assert verdict(finding) == ("gradient", "length", at_lines(120)), said
    assert finding["step"] == int(run_info(*run_ids()).tags["diverged_at_step"]) - 1
    assert finding["line"] == planted_line("length")


@pytest.mark.slow
@pytest.mark.parametrize("line", [87, 120])  # in the first batch, and in a later one
def test_an_outlier_that_throws_the_weights_off_is_blamed_and_not_the_rate(diverge, line):
    overrides = [*STEEP, "task.scale_numbers=false", "optimizer.learning_rate=0.01"]
    finding, said = diverge(*overrides, lines={line: "1.5,1.2,9999,1.1"})
    assert (finding["cause"], finding["rows"], finding["values"]) == (
        "rows",
        at_lines(line),
        [{"age": "9999"}],
    ), said
    assert "threw the weights off" in said


@pytest.mark.slow
def test_several_rows_are_found_in_a_tasks_own_step(diverge):
    task = ["task._target_=faults.OwnStep", "trainer.batch_size=200"]
    lines = dict.fromkeys([2, 99, 201], "1.5,0,1.2,1.1")
    finding, said = diverge(*TABLE, "model._target_=faults.Loans", *task, lines=lines)
    assert verdict(finding) == ("rows", "ratio", at_lines(2, 99, 201)), said


@pytest.mark.slow
def test_a_row_is_followed_through_an_augmentation_that_shuffles(diverge):
    overrides = [*TABLE, "model._target_=faults.linear", "data.batch_transform=faults.shuffled_logarithms"]
    finding, said = diverge(*overrides, lines={33: "-50,1.2,1.2,1.1"})
    assert verdict(finding) == ("rows", "first", at_lines(33)), said
    assert finding["values"] == [{"debt": "-50"}]


@pytest.mark.slow
def test_an_image_is_named_by_its_path(diverge):
    for number, pixels in enumerate(np.random.default_rng(0).integers(1, 255, (40, 4, 4), np.uint8)):
        folder = Path("pets", ("고양이", "dog")[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels * (number != 12)).save(folder / f"{number}.png")
    data = ["+experiment=images", "data.path=pets", "data.validation_fraction=0", "data.image_size=4"]
    finding, said = diverge(*data, "model._target_=faults.normalised_images")
    assert verdict(finding) == ("rows", "brightness", [{"file": "pets/고양이/12.png", "line": None}]), said


@pytest.mark.slow
def test_a_rate_that_a_hook_has_raised_is_replayed(diverge):
    finding, said = diverge(*STEEP, "optimizer.learning_rate=0.01", "hooks=[faults.raise_rate]")
    assert finding["cause"] == "learning_rate", said


@pytest.mark.slow
def test_a_fault_that_the_replay_does_not_repeat_blames_nothing(diverge):
    overrides = [*STEEP, "optimizer.learning_rate=0.01", "checkpoint.every_seconds=null"]
    finding, said = diverge(*overrides, "hooks=[faults.spoil_weights]")
    assert verdict(finding) == ("not_repeated", None, []), said
    assert "did not repeat that" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishap", "told"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGINT), "the search was interrupted"),
        (lambda: 1 / 0, "the search failed (ZeroDivisionError"),
        (None, "the time ran out. A higher trainer.postmortem_seconds"),
    ],
)
def test_a_search_that_is_cut_short_leaves_the_failure_as_it_is(diverge, monkeypatch, mishap, told):
    advance = Replay.advance

    def advance_and_meet_it(*arguments):
        reached = advance(*arguments)
        mishap()
        return reached

    monkeypatch.setattr(Replay, "advance", advance_and_meet_it)
    overrides = [*STEEP, "optimizer.learning_rate=2", "checkpoint.every_steps=2"]
    finding, said = diverge(*overrides, f"trainer.postmortem_seconds={3600 if mishap else 1e-9}")
    assert verdict(finding) == ("unknown", None, [])
    assert told in said
    assert run_info(*run_ids()).status == "FAILED"


@pytest.mark.slow
@pytest.mark.parametrize("division", ["trainer.shards=2", "trainer.accumulate=2", "trainer.jit=true"])
def test_a_row_is_found_however_the_step_is_computed(diverge, division):
    finding, said = diverge(*RAW, "model._target_=faults.ratios", division, lines={120: "1.5,0,1.2,1.1"})
    assert verdict(finding) == ("rows", "ratio", at_lines(120)), said


@pytest.mark.slow
def test_no_replay_is_tried_without_the_memory_for_it(diverge, monkeypatch):
    monkeypatch.setattr("orchestrator.engine.postmortem.replay_source.usable_memory", lambda: 100)
    finding, said = diverge(*STEEP, "optimizer.learning_rate=2")
    assert (finding["cause"], "has no memory for them" in said) == ("unknown", True)
