"""A run that is killed on a card resumes to the bits of one that was not."""

import json
import signal
from pathlib import Path

import pytest

from orchestrator.store.tracking import tags
from tests.gpu.commands import Killed, in_forks
from tests.runs import SMALL, curves

EXACT = ["device.deterministic=true", "checkpoint.every_steps=3"]
SCRIPT = """
import json, pathlib, keras, numpy as np

keras.utils.set_random_seed(3)
x = np.random.normal(size=(64, 5)).astype("float32")
layers = [keras.layers.Dense(8, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((5,)), *layers])
model.compile("adam", "mse")
history = model.fit(x, x.sum(axis=1), 8, epochs=3, validation_split=0.25, shuffle=False, verbose=0)
assert model.weights[0].value.device.endswith("GPU:0")
pathlib.Path("losses.json").write_text(json.dumps(history.history["val_loss"]))
"""


def kill_and_resume(machine, command, **options):
    """Return the outcome of the resumed command, once it is known to equal that of an undisturbed one."""
    commands = {"whole": command, "killed": Killed(command, at_step=7), "resumed": command}
    whole, killed, resumed = in_forks(machine, commands, **options).values()

    assert killed.status == -signal.SIGKILL, killed.output
    assert resumed.run.id == killed.run_id != whole.run.id
    assert resumed.run.tags["resumed_at_steps"] != "[0]"
    assert tags.NOT_BIT_EXACT not in resumed.run.tags
    assert resumed.weights == whole.weights
    assert curves(resumed.run.id) == curves(whole.run.id)
    return resumed


def test_a_run_takes_the_card_by_default_and_resumes(gpus, workdir):
    resumed = kill_and_resume(gpus, [*SMALL, *EXACT, "model=cnn"])

    assert resumed.run.tags[tags.DEVICE].startswith("GPU 0")
    assert resumed.run.metrics["system/gpu_0_memory_mb"] > 0


def test_a_run_on_two_cards_resumes_with_loss_scaling(gpus, workdir):
    command = [*SMALL, *EXACT, "device=multi_gpu", "trainer.precision=mixed_float16"]
    resumed = kill_and_resume(gpus, command, cards=2)

    assert "GPU 1" in resumed.run.tags[tags.DEVICE]


def test_a_script_resumes_to_the_result_that_it_has_under_python(gpus, workdir):
    Path("train.py").write_text(SCRIPT)
    kill_and_resume(gpus, ["run", *EXACT, "train.py"])
    resumed_losses = json.loads(Path("losses.json").read_text())

    under_python = gpus.python("train.py", cwd=workdir, skip_xla=True)

    assert under_python.returncode == 0, under_python.output
    expected = json.loads(Path("losses.json").read_text())
    assert resumed_losses == pytest.approx(expected, rel=gpus.tolerance)
