"""A sweep or a team that cannot use its cards stops once, with the cause."""

from pathlib import Path

from tests.gpu.test_faults import NO_VMM
from tests.runs import SMALL

HIDES_THE_CARDS = "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '-1'\nimport tensorflow\n"


def test_a_sweep_on_a_vgpu_stops_at_its_first_trial(standin, workdir):
    done = standin.orchestrator("-m", *SMALL, "seed=0,1,2", cwd=workdir, fault="no-vmm")

    assert done.returncode == 2, done.output
    assert done.output.count(NO_VMM) == 1


def test_a_script_that_hides_its_workers_cards_is_told_so(standin, workdir):
    Path("train.py").write_text(HIDES_THE_CARDS)
    done = standin.orchestrator("run", "device.workers=2", "train.py", cwd=workdir, cards=2)

    assert done.returncode == 2, done.output
    assert "CUDA_VISIBLE_DEVICES=-1 hides every GPU" in done.stderr
    assert "Traceback" not in done.output
