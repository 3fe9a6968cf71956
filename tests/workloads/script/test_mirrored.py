"""A `fit` under `MirroredStrategy`, on two logical devices of the CPU."""

import pytest

import orchestrator
from tests.runs import curves, run_ids
from tests.workloads.script.launch import PROGRAMS, command, python, result_of

PROGRAM = PROGRAMS / "mirrored.py"


@pytest.mark.slow
def test_arrays_and_datasets_train_in_the_engine_to_the_bits_of_fit(workdir):
    done = command(workdir, "run", "trainer.fast_paths=false", PROGRAM, "datasets")

    ours = result_of(done)
    theirs = result_of(python(workdir, PROGRAM, "datasets"))
    for our_curves, their_curves in zip(ours["curves"], theirs["curves"], strict=True):
        assert our_curves == their_curves
    assert ours == theirs
    assert "own loop" not in done.stderr


@pytest.mark.slow
def test_a_kill_in_mid_epoch_loses_nothing_of_either_replica(workdir):
    arguments = ["run", "seed=0", "checkpoint.every_steps=5", PROGRAM]
    whole = command(workdir, *arguments)
    command(workdir, *arguments, kill_at=10)

    resumed = command(workdir, *arguments)

    assert result_of(resumed) == result_of(whole)
    assert "from step 10" in resumed.stderr
    assert "exact" not in resumed.stderr
    second, first = run_ids()
    assert curves(second) == curves(first)
    assert len(orchestrator.load("last").predict({"x": [[1.0, 0.0, 0.0, 0.0]]})) > 0
