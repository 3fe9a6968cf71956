"""A run that trains in pieces."""

import dataclasses

import pytest

import orchestrator
from orchestrator.cli.rerun import lacked_determinism
from orchestrator.compat.tensorflow import deterministic_ops
from orchestrator.config.compose import compose
from orchestrator.engine.cadence import Segment
from orchestrator.engine.stepper import StepPlan
from orchestrator.jobs.pieces import divide
from orchestrator.runs.numerics import Numerics
from orchestrator.runtime.devices.device import Device
from orchestrator.runtime.devices.gpu import Gpu
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.recorder import Recorder
from tests.runs import SMALL, run_info

RATE = "optimizer.learning_rate"
HISTORY = f"trainer.history=[{{until:5,{RATE}:0.5}},{{until:10,{RATE}:0.25}}]"
ON_A_CARD = Device("GPU 0", 1, None, [Gpu("CUDA", 0, "RTX 4090", "GPU-a", "GPU-a")])


@pytest.mark.parametrize(
    ("until", "step", "pieces"),
    [
        (None, 0, [(5, 0.5), (10, 0.25), (None, None)]),
        (None, 5, [(10, 0.25), (None, None)]),
        (10, 0, [(5, 0.5), (10, 0.25)]),
        (3, 0, [(3, 0.5)]),
        (12, 10, [(12, None)]),
    ],
)
def test_a_history_divides_what_is_left_of_a_segment(workdir, until, step, pieces):
    found = divide(Segment(until), compose([HISTORY]), step)
    assert [(piece.until, piece.values.get(RATE)) for piece in found] == pieces


@pytest.mark.slow
def test_pieces_on_a_gpu_are_no_resume(workdir, cli, monkeypatch):
    on_this_machine = Numerics.of
    monkeypatch.setattr(Numerics, "of", lambda _, *rest, **named: on_this_machine(ON_A_CARD, *rest, **named))
    result = orchestrator.train([*SMALL, "trainer.epochs=1", f"trainer.history=[{{until:5,{RATE}:0.01}}]"])
    assert tags.NOT_BIT_EXACT not in run_info(result.id).tags

    assert cli("resume", "last", "trainer.epochs=2").returncode == 0
    assert run_info(result.id).tags[tags.NOT_BIT_EXACT].startswith("from step 8: a GPU")

    done = cli("rerun", "last")
    assert done.returncode == 0
    assert "no longer bit-exact" not in done.stderr


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_a_rerun_knows_that_a_script_has_turned_determinism_on(workdir, is_deterministic):
    with deterministic_ops():
        numerics = dataclasses.replace(Numerics.of(ON_A_CARD, StepPlan(), 1), deterministic=is_deterministic)
    with Recorder.create(open_store(), "script", None, {tags.DEVICE: "GPU 0"}) as recorder:
        numerics.store(recorder, None)
    assert lacked_determinism(open_store(), run_info(recorder.id)) is not is_deterministic
