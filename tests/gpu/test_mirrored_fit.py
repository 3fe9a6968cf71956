"""A script's `fit` under `MirroredStrategy`, on two cards."""

import json

from orchestrator.store.tracking.connection import open_store
from tests.runs import run_ids, run_info
from tests.workloads.script.launch import PROGRAMS


def test_a_mirrored_fit_trains_in_the_engine_on_both_cards_as_under_python(gpus, workdir):
    open_store()
    program = str(PROGRAMS / "mirrored.py")
    settings = ["trainer.fast_paths=false", "device.deterministic=true"]

    ours = gpus.orchestrator("run", *settings, program, cwd=workdir, cards=2)
    theirs = gpus.python(program, cwd=workdir, cards=2)

    assert ours.returncode == theirs.returncode == 0, ours.output + theirs.output
    assert "own loop" not in ours.stderr
    assert json.loads(ours.stdout.rpartition("RESULT")[2]) == json.loads(
        theirs.stdout.rpartition("RESULT")[2]
    )
    assert run_info(*run_ids()).tags["device"].count("GPU") == 2
