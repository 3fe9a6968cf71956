"""A checkpoint of an earlier release holds only `Evaluation.state` of what hooks remember."""

import dataclasses
from pathlib import Path

import pytest

from orchestrator.store.checkpoints import file
from tests.runs import SMALL, run_info

RUN = [*SMALL, "trainer.epochs=3", "trainer.jit=false", "checkpoint.every_steps=8"]
HOOKS = """
import random

SEEN = []


def with_state_only(evaluation):
    evaluation.state["calls"] = evaluation.state.get("calls", 0) + 1
    evaluation.log("calls", evaluation.state["calls"])


def with_a_global(evaluation):
    if evaluation.step != 16:
        SEEN.append(evaluation.step)


def drawing(evaluation):
    evaluation.log("drawn", random.random())
"""
LACKS = "from step 8: the checkpoint of an earlier release lacks "


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hook", "expected"),
    [
        ("with_state_only", None),
        ("with_a_global", LACKS + "earlier_hooks.SEEN"),
        ("drawing", LACKS + "the random generators that the hooks draw from"),
    ],
)
def test_the_run_is_tagged_once_its_hooks_show_that_they_lost_something(
    workdir, stop_early, cli, monkeypatch, hook, expected
):
    Path("earlier_hooks.py").write_text(HOOKS)
    run_id = stop_early([*RUN, f"hooks=[earlier_hooks.{hook}]"], step=8)
    paths = list(Path().rglob("step-*8.npz"))  # the run's own, and the store's copy
    checkpoint = file.read_checkpoint(paths[0])
    states = checkpoint.progress["callback_states"]
    kept = {key: state for key, state in states.items() if not key.startswith("hook_")}
    earlier = dataclasses.replace(checkpoint, progress=checkpoint.progress | {"callback_states": kept})
    with monkeypatch.context() as patch:
        patch.setattr(file.migrations, "CHECKPOINT", file.migrations.Format([dict]))  # writes version 2
        for path in paths:
            file.write_checkpoint(path, earlier)

    done = cli("resume", run_id)

    assert done.returncode == 0, done.stderr
    assert run_info(run_id).tags.get("not_bit_exact") == expected
