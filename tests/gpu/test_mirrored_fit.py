"""A script's `fit` under `MirroredStrategy`, on two cards."""

from orchestrator.store.tracking.connection import open_store
from tests.runs import run_ids, run_info
from tests.workloads.script.launch import PROGRAMS, result_of


def test_a_mirrored_fit_trains_in_the_engine_on_both_cards_as_under_python(gpus, workdir):
    open_store()
    program = str(PROGRAMS / "mirrored.py")

    ours = gpus.orchestrator("run", "trainer.fast_paths=false", program, cwd=workdir, cards=2)
    theirs = gpus.python(program, cwd=workdir, cards=2)

    assert ours.returncode == theirs.returncode == 0, ours.output + theirs.output
    assert "own loop" not in ours.stderr
    assert result_of(ours) == result_of(theirs)
    assert run_info(*run_ids()).tags["device"].count("GPU") == 2
