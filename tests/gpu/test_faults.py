"""`doctor` and a run name what is wrong with a machine's cards."""

import json
from pathlib import Path

import pytest

from orchestrator.store.tracking import tags
from tests.gpu.commands import in_forks
from tests.runs import SMALL

NO_CUDA = "There is an NVIDIA GPU, and TensorFlow could not load the CUDA libraries"
NO_VMM = "needs CUDA's virtual memory management, and the GPU lacks it, as some vGPUs do"
SCRIPT = "import keras\nkeras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])\n"


def doctors_checks(machine, folder, status, **options):
    done = machine.orchestrator("doctor", "--json", cwd=folder, **options)
    assert done.returncode == status, done.output
    return json.loads(done.stdout)["checks"]


def test_doctor_finds_working_cards_well(gpus, workdir):
    cards = 2 if gpus.is_standin else 1
    checks = doctors_checks(gpus, workdir, status=0, cards=cards)

    products = [check["message"] for check in checks if check["topic"] == "product"]
    assert [message.partition(":")[0] for message in products] == ["CPU", "GPU 0", "GPU 1"][: 1 + cards]


@pytest.mark.parametrize(
    ("fault", "cause", "fix"),
    [
        ("no-cuda", f"{NO_CUDA} (missing: libcud", "tensorflow[and-cuda]"),
        ("no-vmm", NO_VMM, "device=cpu"),
        ("bad-nccl", "across the GPUs failed: The replicas add numbers wrongly", "Update the driver"),
    ],
    ids=["no-cuda", "no-vmm", "bad-nccl"],
)
def test_doctor_names_the_fault_and_its_fix(standin, workdir, fault, cause, fix):
    checks = doctors_checks(standin, workdir, status=1, cards=2, fault=fault)

    [problem] = [check for check in checks if check["status"] == "problem"]
    assert cause in problem["message"]
    assert fix in problem["fix"]


def test_without_cuda_only_a_run_that_asked_for_no_gpu_takes_the_cpu(standin, workdir):
    asked = ["device=gpu", "device.gpus=0.5", "device.select=0"]
    commands = {"auto": SMALL} | {override: [*SMALL, override] for override in asked}
    outcomes = in_forks(standin, commands, fault="no-cuda")

    assert f"warning: training on the CPU. {NO_CUDA}" in outcomes["auto"].output
    assert outcomes["auto"].run.tags[tags.DEVICE].startswith("CPU")
    for override in asked:
        assert outcomes[override].status == 2
        assert f"error: This run needs a GPU. {NO_CUDA}" in outcomes[override].output


def test_on_a_vgpu_a_run_names_the_cause_and_the_fix_works(standin, workdir):
    Path("train.py").write_text(SCRIPT)
    commands = {"config": SMALL, "script": ["run", "train.py"], "fixed": ["run", "device=cpu", "train.py"]}
    config, script, fixed = in_forks(standin, commands, fault="no-vmm").values()

    for outcome in (config, script):
        assert outcome.status == 2, outcome.output
        assert NO_VMM in outcome.output
        assert "Traceback" not in outcome.output
    assert fixed.run.status == "FINISHED"


def test_replicas_do_not_train_with_wrong_sums_or_on_cards_that_are_not_there(standin, workdir):
    commands = {
        "wrong sums": [*SMALL, "device=multi_gpu"],
        "too many": [*SMALL, "device=multi_gpu", "device.gpus=4"],
        "too small": [*SMALL, "device.gpus=0.25"],
    }
    wrong_sums, too_many, too_small = in_forks(standin, commands, cards=2, fault="bad-nccl").values()

    assert wrong_sums.status == 1
    assert "error: The replicas add numbers wrongly" in wrong_sums.output
    assert too_many.status == 2
    assert "more GPUs than there are: GPU 0 (NVIDIA Stand-in), GPU 1" in too_many.output
    assert too_small.status == 2
    assert "Pass at least device.gpus=0.44" in too_small.output


def test_workers_do_not_train_with_wrong_sums(standin, workdir):
    command = [*SMALL, "device.workers=2", "trainer.shards=2"]
    done = standin.orchestrator(*command, cwd=workdir, cards=2, fault="bad-nccl")

    assert done.returncode == 1
    assert "error: The workers add numbers wrongly" in done.stderr
