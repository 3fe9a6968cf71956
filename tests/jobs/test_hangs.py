"""A signal while the user's code hangs. Each piece of that code sends the signal itself, and then waits."""

import os
import signal
import subprocess
import sys

import pytest

import orchestrator
from orchestrator.runtime.signals import stop
from tests.runs import assert_same_run, run_ids, run_info
from tests.workloads.script import launch

RUN = ["+experiment=digits", "data.limit=100", "trainer.epochs=3", "model.hidden=[8]"]
SOURCE = """
import os
import threading

import numpy as np


def hang():
    if number := os.environ.pop("HANG_WITH", None):
        os.kill(os.getpid(), int(number))
        wait()


def wait():
    threading.Event().wait(60)


def hook(evaluation):
    bias = evaluation.task.model.trainable_weights[-1]
    bias.assign_add(np.arange(10) / 100)
    evaluation.state["calls"] = evaluation.state.get("calls", 0) + 1
    evaluation.log("calls", evaluation.state["calls"])
    if evaluation.epoch == 2:
        hang()


def forgiving_hook(evaluation):
    try:
        hook(evaluation)
        evaluation.log("is_whole", 1)
    except BaseException:
        pass


def native_hook(evaluation):
    import tensorflow as tf

    def forever(_):
        hang()
        return True

    if evaluation.epoch == 2 and "HANG_WITH" in os.environ:
        evaluation.task.model.trainable_weights[-1].assign(np.ones(10))
        rows = tf.data.Dataset.range(1).map(lambda row: tf.py_function(forever, [row], tf.bool)).prefetch(1)
        list(rows)


def transform(batch, generator):
    if generator.bit_generator.seed_seq.entropy[1] == 6 and "HANG_WITH" in os.environ:
        import time, traceback
        from orchestrator.compat.python import current_frames

        # This is read ahead. A run that is not waiting for it yet would stop without noticing.
        main = threading.main_thread().ident
        while "_ahead.result()" not in "".join(traceback.format_stack(current_frames()[main])):
            time.sleep(0.05)
        hang()
    return batch
"""
SCRIPT = """
import os
import keras
import numpy as np
from hanging import hang

x = np.linspace(0, 1, 64, dtype="float32").reshape(32, 2)
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
model.compile("sgd", "mse")


def batches():
    for number in range(1000):
        if number == 10 and os.environ["HANG_IN"] == "generator":
            hang()
        yield x[number % 4 :: 4], x[number % 4 :: 4, :1]


class Nudge(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        model.weights[-1].assign_add([0.1])
        if epoch == 2 and os.environ["HANG_IN"] == "callback":
            hang()


model.fit(batches(), steps_per_epoch=4, epochs=4, verbose=0, shuffle=False, callbacks=[Nudge()])
print("weights", [each.tolist() for each in model.get_weights()])
"""


@pytest.fixture
def hanging(workdir):
    (workdir / "hanging.py").write_text(SOURCE)


@pytest.mark.parametrize(
    ("setting", "number"),
    [
        ("hooks=[hanging.hook]", signal.SIGTERM),
        pytest.param("hooks=[hanging.forgiving_hook]", signal.SIGINT, marks=pytest.mark.slow),
        pytest.param("data.batch_transform=hanging.transform", signal.SIGHUP, marks=pytest.mark.slow),
    ],
)
def test_the_first_signal_saves_a_run_that_hangs(hanging, cli, monkeypatch, setting, number):
    monkeypatch.setattr(stop, "GRACE_S", 0.5)
    monkeypatch.setattr(stop, "LAST_GRACE_S", 600)
    monkeypatch.setenv("HANG_WITH", str(int(number)))
    handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    try:
        stopped = cli(*RUN, setting)
    finally:
        signal.signal(signal.SIGHUP, handler)
    assert stopped.returncode == 128 + number
    assert "hangs in wait (hanging.py, line 15)" in stopped.stderr
    (run_id,) = run_ids()
    assert run_info(run_id).status == "KILLED"
    resumed = orchestrator.train([*RUN, setting])
    assert run_info(run_id).tags["resumed_at_steps"] != "[0]"
    assert_same_run(resumed, orchestrator.train([*RUN, setting, "resume=never"]))


@pytest.mark.slow
def test_a_hook_that_hangs_in_native_code_is_saved_too(hanging, cli_process):
    overrides = [*RUN, "hooks=[hanging.native_hook]"]
    stopped = cli_process(*overrides, env=os.environ | {"HANG_WITH": str(int(signal.SIGTERM))})
    assert stopped.returncode == 128 + signal.SIGTERM
    assert "hangs in native_hook (hanging.py" in stopped.stderr
    assert "cannot be interrupted" in stopped.stderr
    resumed = orchestrator.train(overrides)
    assert run_info(resumed.id).tags["resumed_at_steps"] == "[6]"
    assert_same_run(resumed, orchestrator.train([*overrides, "resume=never"]))


@pytest.mark.slow
@pytest.mark.parametrize("place", ["callback", "generator"])
def test_a_script_that_hangs_ends_and_resumes_from_a_whole_checkpoint(hanging, workdir, place):
    script = workdir / "script.py"
    settings = f"import os\nos.environ['HANG_IN'] = {place!r}\n"
    asked = "if os.path.exists('../hang'):\n    os.environ['HANG_WITH'] = '15'\n"
    for name in ("whole", "stopped"):
        (workdir / name).mkdir()
        (workdir / name / "hanging.py").write_text(SOURCE)
        (workdir / name / script.name).write_text(settings + asked + SCRIPT)
    command = ["run", "checkpoint.every_steps=4", script.name]
    whole = launch.command(workdir / "whole", *command)
    (workdir / "hang").touch()
    stopped = launch.command(workdir / "stopped", *command)
    assert stopped.returncode == 128 + signal.SIGTERM, stopped.stderr
    assert "hangs in wait (hanging.py, line 15)" in stopped.stderr
    (workdir / "hang").unlink()
    resumed = launch.command(workdir / "stopped", *command)
    assert "Continuing" in resumed.stderr
    assert resumed.stdout.rpartition("weights")[1:] == ("weights", whole.stdout.rpartition("weights")[2])


def test_code_that_swallows_the_signal_does_not_outlast_it(workdir):
    (workdir / "source.py").write_text(
        "import os, signal, time\n"
        "from orchestrator.runtime.signals import stop\n"
        "stop.GRACE_S = stop.LAST_GRACE_S = 0.2\n"
        "def download():\n"
        "    for attempt in range(5):\n"
        "        try:\n"
        "            attempt or os.kill(os.getpid(), signal.SIGTERM)\n"
        "            time.sleep(10)\n"
        "        except BaseException:\n"
        "            pass\n"
        "with stop.Stop():\n"
        "    download()\n"
    )
    done = subprocess.run([sys.executable, "source.py"], capture_output=True, text=True, check=False)
    assert done.returncode == 128 + signal.SIGTERM
    assert "hangs in download (source.py, line 8)" in done.stderr
