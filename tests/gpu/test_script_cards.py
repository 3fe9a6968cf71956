"""A script that chooses its own cards and memory, and what its run records."""

import json

import pytest

from orchestrator.store.tracking.connection import open_store
from tests.runs import run_ids, run_info

IMPORTS = """
import keras
import numpy as np
import tensorflow as tf
"""
TRAINS = """
model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
model.compile("sgd", "mse", jit_compile=False)


class Fails(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1 and os.environ.get("FAILS"):
            raise RuntimeError("the first start ends here")


model.fit(np.ones((8, 2)), np.ones(8), batch_size=4, epochs=2, verbose=0, callbacks=[Fails()])
"""
MEASURES_CAP = """
def fits(megabytes):
    try:
        tf.ones([megabytes, 2**18])
    except tf.errors.ResourceExhaustedError:
        return False
    return True


print("fits", fits(200), fits(600))
"""


@pytest.fixture
def run_script(standin, workdir):
    open_store()

    def run(*parts, overrides=(), **options):
        (workdir / "train.py").write_text("\n".join(["import os", *parts]))
        return standin.orchestrator("run", *overrides, "train.py", cwd=workdir, cards=4, **options)

    return run


def sets_mask(mask):
    return f"os.environ['CUDA_VISIBLE_DEVICES'] = '{mask}'"


def only_run():
    (run_id,) = run_ids()
    return run_info(run_id)


def test_a_script_stays_on_its_card_and_its_resume_is_not_called_exact(run_script):
    parts = [sets_mask("3"), IMPORTS, TRAINS]
    overrides = ["device.select=1", "checkpoint.every_steps=1"]
    first = run_script(*parts, overrides=overrides, env={"FAILS": "1"})
    assert first.cards_by_process == [[1]], first.output
    assert "not_bit_exact" not in only_run().tags

    second = run_script(*parts, overrides=overrides)

    assert second.returncode == 0, second.output
    assert only_run().tags["device"].startswith("GPU 1 (")
    assert "device.deterministic=true" in only_run().tags["not_bit_exact"]


def test_a_plain_run_records_the_card_and_the_determinism_that_the_script_chose(run_script, workdir):
    chooses = "tf.config.set_visible_devices(tf.config.list_physical_devices('GPU')[1:], 'GPU')"
    too_late = sets_mask("0,1,2")
    determinism = "tf.config.experimental.enable_op_determinism()"

    done = run_script(
        IMPORTS, "os.putenv('CUDA_VISIBLE_DEVICES', '1,3,2')", chooses, too_late, determinism, TRAINS
    )

    assert done.cards_by_process == [[3]], done.output
    run = only_run()
    assert run.tags["device"].startswith("GPU 3 (")
    assert run.tags["device"].count("(") == 1
    assert [name for name in run.metrics if name.endswith("_percent") and "gpu" in name] == [
        "system/gpu_0_percent"
    ]
    numerics = json.loads(next(workdir.rglob("numerics.json")).read_text())
    assert numerics["deterministic"]
    assert "," not in numerics["hardware"]


def test_a_script_that_hides_the_cards_is_recorded_on_the_cpu_with_the_cause(run_script):
    done = run_script(sets_mask("7"), "import tensorflow as tf", "tf.ones(2)")

    assert done.returncode == 0, done.output
    assert "training on the CPU. The script hides every GPU with CUDA_VISIBLE_DEVICES=7" in done.stderr
    assert only_run().tags["device"].startswith("CPU")


def test_a_script_that_hides_the_card_that_was_asked_for_stops(run_script):
    done = run_script(sets_mask(""), "import tensorflow as tf", "tf.ones(2)", overrides=["device=gpu"])

    assert done.returncode == 1
    assert "This run needs a GPU. The script hides every GPU" in done.stderr


GROWS = "tf.config.experimental.set_memory_growth(card, True)"
ASKS_FOR_MORE = """
tf.config.set_logical_device_configuration(card, [tf.config.LogicalDeviceConfiguration(memory_limit=2000)])
tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(gpu_options={"allow_growth": True}))
"""


@pytest.mark.parametrize("setup", [f"{GROWS}\ntf.ones(1)\n{GROWS}", ASKS_FOR_MORE], ids=["growth", "limit"])
def test_a_share_caps_the_memory_however_the_script_configures_it(run_script, setup):
    finds_card = "import tensorflow as tf\n[card] = tf.config.list_physical_devices('GPU')"
    small_reserve = {"TF_DEVICE_MIN_SYS_MEMORY_IN_MB": "624"}  # a quarter then has 400 MiB

    done = run_script(
        finds_card, setup, MEASURES_CAP, overrides=["device.gpus=0.25"], memory_mb=4096, env=small_reserve
    )

    assert "fits True False" in done.stdout, done.output
    assert only_run().tags["device"].startswith("25% of GPU")


def test_trials_whose_script_names_another_card_keep_to_the_sweeps(run_script):
    parts = ["RATE = 1", IMPORTS, sets_mask("1"), TRAINS]

    done = run_script(*parts, overrides=["-m", "script.set.RATE=1,2", "device.select=[2,3]"])

    assert done.returncode == 0, done.output
    assert len(done.cards_by_process) == 2
    assert all(cards in ([2], [3]) for cards in done.cards_by_process)
