"""Each trial of a sweep trains on the card, or the share of one, that it was given."""

import json
from pathlib import Path

from orchestrator.store.tracking import tags
from tests.jobs.sweeps.processes import trials_of_last_sweep
from tests.runs import SMALL

# Each trial notes its process, and the memory cap of each GPU that TensorFlow has there.
HOOK = """
import json, os, pathlib, uuid
import tensorflow as tf

def note(evaluation):
    caps = []
    for device in tf.config.get_visible_devices("GPU"):
        configured = tf.config.get_logical_device_configuration(device)
        caps.append(configured[0].memory_limit if configured else None)
    pathlib.Path(f"trial-{uuid.uuid4().hex}.json").write_text(json.dumps({"pid": os.getpid(), "caps": caps}))
"""


def sweep(machine, *overrides):
    """Return the finished command, the trials' runs, and what the trials noted."""
    Path("noting.py").write_text(HOOK)
    command = ["-m", *SMALL, "trainer.epochs=1", "hooks=[noting.note]", *overrides]
    done = machine.orchestrator(*command, cwd=Path.cwd(), cards=2)
    assert done.returncode == 0, done.output
    _, trials = trials_of_last_sweep()
    assert {trial.status for trial in trials} == {"FINISHED"}
    return done, trials, [json.loads(path.read_text()) for path in Path().glob("trial-*.json")]


def test_trials_take_a_whole_card_each(gpus, workdir):
    done, trials, notes = sweep(gpus, "seed=0,1,2,3")

    assert [trial.tags[tags.DEVICE][:3] for trial in trials] == ["GPU"] * 4
    assert [note["caps"] for note in notes] == [[None]] * 4
    if gpus.is_standin:
        assert done.cards_by_process == [[0], [1]]
        assert {note["pid"] for note in notes} == {each.pid for each in done.reports if each.cards_used}


def test_trials_share_the_selected_card_with_capped_memory(gpus, workdir):
    done, trials, notes = sweep(gpus, "seed=0,1", "device.gpus=0.5", "device.select=1")

    assert [trial.tags[tags.DEVICE][:10] for trial in trials] == ["50% of GPU"] * 2
    assert all(note["caps"][0] for note in notes)
    if gpus.is_standin:
        assert done.cards_by_process == [[1], [1]]
        assert [note["caps"] for note in notes] == [[4096 // 2 - 1536]] * 2
