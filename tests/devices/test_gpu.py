"""For machines with an NVIDIA or AMD GPU: `make test-gpu`."""

import json

import pytest

from orchestrator.devices.discovery import visible_gpus
from orchestrator.tracking import tags
from orchestrator.tracking.lookup import find_run
from orchestrator.tracking.session import open_store
from tests.runs import SMALL, curve, interrupted
from tests.sweeps.processes import trials_of_last_sweep

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not visible_gpus(), reason="there is no GPU")]
needs_two = pytest.mark.skipif(len(visible_gpus()) < 2, reason="needs two GPUs")


@pytest.fixture
def trained(cli_process):
    def run(*arguments):
        done = cli_process(*arguments)
        assert done.returncode == 0, done.stderr
        return find_run(open_store(), "last")

    return run


def test_doctor_finds_each_gpus_product_right(cli_process):
    report = json.loads(cli_process("doctor", "--json").stdout)
    assert report["ok"], report
    assert sum(check["topic"] == "product" for check in report["checks"]) == 1 + len(visible_gpus())


@pytest.mark.parametrize("precision", ["float32", "mixed_float16"])
def test_auto_trains_on_the_gpu_and_logs_its_use(trained, precision):
    run = trained("+experiment=digits", f"trainer.precision={precision}")
    assert run.tags[tags.DEVICE].startswith("GPU")
    assert run.metrics["system/gpu_0_memory_mb"] > 0
    assert float(run.tags[tags.BEST_SCORE]) > 0.95


def test_a_deterministic_gpu_run_resumes_bit_for_bit(trained):
    command = [*SMALL, "model=cnn", "device=gpu", "device.deterministic=true", "checkpoint.every_steps=3"]
    interrupted(command, at_step=7)
    assert trained(*command).tags[tags.WEIGHTS_SHA256] == trained(*command).tags[tags.WEIGHTS_SHA256]


def test_a_sweep_compares_the_cpu_with_the_gpu(trained):
    trained("-m", *SMALL, "device=cpu,gpu", "search.parallel=1")
    assert [run.tags[tags.DEVICE][:3] for run in trials_of_last_sweep()[1]] == ["CPU", "GPU"]


def test_four_trials_share_one_card(trained):
    trained("-m", *SMALL, "seed=0,1,2,3", "device.gpus=0.25", "device.select=0")
    assert all(run.tags[tags.DEVICE].startswith("25% of GPU") for run in trials_of_last_sweep()[1])


@needs_two
def test_two_gpus_follow_the_loss_of_one(trained):
    plain = [*SMALL, "model.dropout=0", "trainer.log_every=1"]
    one, two = trained(*plain, "device=gpu"), trained(*plain, "device=multi_gpu", "device.gpus=2")
    assert two.tags[tags.DEVICE].count("GPU ") >= 2
    # Looser than on the CPU, since GPUs multiply in TF32.
    assert dict(curve(two.id, "train/loss")) == pytest.approx(dict(curve(one.id, "train/loss")), rel=1e-2)
