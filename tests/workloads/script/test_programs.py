"""Twelve ordinary Keras programs, which know nothing of this project, under `run`."""

import signal

import pytest

from tests.runs import curves, run_ids, run_info
from tests.workloads.script.launch import PROGRAMS, command, python, result_of

# Each with the steps of its two kills, and the score that it reaches under Python in every try.
CASES = {
    "augmented_cnn": (30, 63, 0.85),
    "fine_tuning": (27, 87, 0.75),
    "text_vectorization": (21, 50, 0.95),
    "seq2seq": (40, 100, 0.7),
    "vae": (25, 58, 0.7),
    "gan": (40, 100, 0.5),
    "two_outputs": (10, 60, 0.9),
    "timeseries": (33, 80, 0.85),
    "image_folder": (30, 70, 0.9),
    "py_dataset": (30, 80, 0.8),
    "columns": (30, 80, 0.9),
    "folds": (50, 95, 0.9),
}
# These set a seed and shuffle nothing.
REPEATABLE = ["text_vectorization", "seq2seq", "vae", "gan", "two_outputs", "columns"]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_program_learns_and_ends_identically_after_two_kills(name, workdir):
    *kills, least_score = CASES[name]
    arguments = [
        "run",
        "seed=0",
        f"tracking.uri={workdir}",
        "checkpoint.every_steps=7",
        PROGRAMS / f"{name}.py",
    ]
    whole = result_of(command(workdir / "whole", *arguments))
    assert whole["score"] >= least_score
    for step in kills:
        killed = command(workdir / "killed", *arguments, kill_at=step)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    resumed = command(workdir / "killed", *arguments)
    assert result_of(resumed) == whole
    assert "exact" not in killed.stderr + resumed.stderr
    second, first = run_ids()
    assert curves(second) == curves(first)
    assert run_info(second).tags["weights_sha256"] == run_info(first).tags["weights_sha256"]
    assert len(run_info(second).tags["resumed_at_steps"].split(",")) == 2
    assert "0" not in run_info(second).tags["resumed_at_steps"].strip("[]").split(", ")


@pytest.mark.slow
@pytest.mark.parametrize("name", REPEATABLE)
def test_a_program_that_shuffles_nothing_gets_the_very_bits_of_fit(name, workdir):
    ours = result_of(command(workdir, "run", "trainer.fast_paths=false", PROGRAMS / f"{name}.py"))
    keras = result_of(python(workdir, PROGRAMS / f"{name}.py"))
    if name == "seq2seq":  # how far fit has read its endless generator ahead varies
        del ours["draws"], keras["draws"]
    assert ours == keras
