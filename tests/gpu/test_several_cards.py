"""One run on two cards, as replicas in one process or as workers, follows the run on one card."""

import signal

import pytest

from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import find_run
from tests.gpu.commands import Killed, in_forks, in_one_process, losses_of
from tests.runs import SMALL, curves
from tests.samples import write_samples

DIGITS = [*SMALL, "model.dropout=0", "trainer.log_every=1", "optimizer.global_clipnorm=0.5"]
# An embedding has sparse gradients, which take another way between the cards.
TEXT = [
    *["+experiment=text", "data.path=rows.csv", "data.inputs=[answer]", "data.target=grade"],
    *["model.dropout=0", "trainer.batch_size=8", "trainer.epochs=2", "trainer.log_every=1"],
]


def on_two_workers(machine, folder, command):
    done = machine.orchestrator(*command, "device.workers=2", cwd=folder, cards=2)
    assert done.returncode == 0, done.output
    if machine.is_standin:
        assert done.cards_by_process == [[0], [1]]
        assert all(any(name.startswith("nccl") for name in each.operations) for each in done.reports)
    return find_run(open_store(), "last")


def test_replicas_follow_the_loss_of_one_card(gpus, workdir):
    write_samples(workdir)
    commands = {
        "digits on two": [*DIGITS, "device=multi_gpu"],
        "digits on one": [*DIGITS, "device=gpu", "device.select=1"],
        "text on two": [*TEXT, "device=multi_gpu"],
        "text on one": [*TEXT, "device=gpu"],
        "afterwards on the cpu": [*DIGITS, "device=cpu"],
    }
    outcomes = in_one_process(gpus, commands, cards=2)

    for name in ("digits", "text"):
        on_two = outcomes[f"{name} on two"]
        assert "GPU 0" in on_two.run.tags[tags.DEVICE]
        assert "GPU 1" in on_two.run.tags[tags.DEVICE]
        assert on_two.losses == pytest.approx(outcomes[f"{name} on one"].losses, rel=gpus.tolerance)
    assert outcomes["digits on one"].variable_devices == {"GPU:1"}
    assert outcomes["afterwards on the cpu"].variable_devices == {"CPU:0"}


def test_workers_follow_one_card_and_with_shards_resume_its_run_to_the_same_bits(gpus, workdir):
    sharded = [*DIGITS, "trainer.shards=4", "device.deterministic=true", "checkpoint.every_steps=3"]
    commands = {"whole": sharded, "killed": Killed(sharded, at_step=5)}
    whole, killed = in_forks(gpus, commands, cards=2).values()
    assert killed.status == -signal.SIGKILL, killed.output

    resumed = on_two_workers(gpus, workdir, sharded)
    assert resumed.id == killed.run_id
    assert resumed.tags[tags.WEIGHTS_SHA256] == whole.weights
    assert curves(resumed.id) == curves(whole.run.id)

    without_shards = on_two_workers(gpus, workdir, DIGITS)
    assert losses_of(without_shards) == pytest.approx(whole.losses, rel=gpus.tolerance)
