"""Starting TensorFlow on a device. tests/gpu does that for real, on equal NVIDIA cards.

The fake here is for what those cannot show: cards that differ, a plug-in's, and more cores than there are.
"""

import os
import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from orchestrator.config.placement import DeviceSettings
from orchestrator.errors import UserError
from orchestrator.runtime.devices import runtime
from orchestrator.runtime.devices.device import use_device
from orchestrator.runtime.devices.gpu import Gpu
from orchestrator.runtime.devices.loading import hidden_messages
from orchestrator.runtime.devices.memory import memory_cap

CARD = Gpu("CUDA", 0, "RTX 4090", "GPU-0", "GPU-0", total_bytes=24 * 10**9, capability=(8, 9))


@pytest.fixture
def tf(nvml, new_process, monkeypatch):
    """A TensorFlow that sees the fake cards within the mask that is in force when it first looks."""
    nvml.cards = [("RTX 3060", 10), ("RTX 4090", 22), ("RTX 4090", 15)]
    fake = mock.MagicMock(mask=None, extra_gpus=[], __version__="2.0.0")

    def physical(kind):
        fake.mask = fake.mask or os.environ.get("CUDA_VISIBLE_DEVICES", "")
        masked = [entry for entry in fake.mask.split(",") if entry.startswith("GPU")]
        return [SimpleNamespace(name=name) for name in masked + fake.extra_gpus]

    fake.config.list_physical_devices = physical
    fake.config.list_logical_devices.return_value = ["CPU:0"]
    fake.config.experimental.get_device_details.return_value = {}
    fake.config.LogicalDeviceConfiguration = dict
    threads = fake.config.threading
    threads.get_intra_op_parallelism_threads = lambda: (
        threads.set_intra_op_parallelism_threads.call_args.args[0]
    )
    threads.get_inter_op_parallelism_threads.return_value = 0
    fake.sysconfig.get_build_info.return_value = {"is_cuda_build": True, "cuda_version": "12.5"}
    monkeypatch.setattr(f"{use_device.__module__}.import_tensorflow", lambda: fake)
    monkeypatch.setattr(f"{use_device.__module__}.usable_cores", lambda: 8)
    monkeypatch.setattr(runtime, "has_started", lambda: fake.config.set_visible_devices.called)
    return fake


def test_auto_takes_the_card_with_most_free_memory_says_so_and_logs_its_use(tf, capsys):
    with use_device(DeviceSettings()) as device:
        assert (tf.mask, device.description, len(device.cards)) == ("GPU-1abc-def", "GPU 1 (RTX 4090)", 1)
        assert device.sample()["system/gpu_0_percent"] == 71
        assert device.sample()["system/gpu_0_memory_mb"] == 2000
    assert "Chose GPU 1 (RTX 4090) with 22.0 GB free of 3 GPUs" in capsys.readouterr().err
    assert "CUDA_VISIBLE_DEVICES" not in os.environ


def test_a_cpu_run_sees_no_gpu_and_lists_the_idle_ones(tf):
    with use_device(DeviceSettings("cpu")) as device:
        assert (tf.mask, len(device.cards), len(device.idle_gpus)) == ("-1", 0, 3)
    with (
        pytest.raises(UserError, match="started in this process without its GPUs"),
        use_device(DeviceSettings("gpu")),
    ):
        pass


@pytest.mark.parametrize(("capability", "outside"), [((7, 5), 1050), ((8, 9), 1536), ((12, 0), 1800)])
def test_four_quarters_of_a_card_fit_on_it_with_what_each_takes_outside_its_cap(capability, outside):
    card = replace(CARD, capability=capability)
    assert 4 * (memory_cap(card, 0.25) + outside * 2**20) == card.total_bytes


def test_the_smallest_share_that_an_error_names_works_and_follows_tensorflows_setting(monkeypatch):
    with pytest.raises(UserError, match=r"at least device\.gpus=0\.08"):
        memory_cap(CARD, 0.07)
    assert memory_cap(CARD, 0.08) >= 256 * 2**20
    monkeypatch.setenv("TF_DEVICE_MIN_SYS_MEMORY_IN_MB", "600")
    assert memory_cap(CARD, 0.07) == pytest.approx(0.07 * 24e9 - 600 * 2**20, abs=1)


def test_a_plug_ins_device_is_chosen_through_tensorflow(tf, nvml):
    nvml.cards, tf.extra_gpus = [], ["Intel(R) UHD Graphics", "Radeon RX 5500M"]
    with use_device(DeviceSettings("gpu")):
        assert [gpu.name for gpu in tf.config.set_visible_devices.call_args.args[0]] == ["Radeon RX 5500M"]


@pytest.mark.parametrize(
    ("asked", "recorded", "used"), [(None, None, 8), (None, 3, 3), (None, 32, 8), (2, 3, 2)]
)
def test_a_resumed_run_keeps_its_threads_where_it_can(tf, asked, recorded, used):
    with use_device(DeviceSettings("cpu", threads=asked), recorded) as device:
        assert device.threads == used


def test_a_card_that_was_hidden_after_it_was_given_is_refused_with_the_mask(tf, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    with pytest.raises(UserError, match=r"(?s)CUDA_VISIBLE_DEVICES=-1 hides every GPU.*device=cpu"):
        runtime.start(tf, [CARD], threads=1)


def test_hidden_messages_are_shown_only_after_a_failure(capfd, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    with hidden_messages():
        os.write(2, b"noise")
    with pytest.raises(ImportError), hidden_messages():
        os.write(2, b"the cause")
        raise ImportError
    assert capfd.readouterr().err == "the cause"


@pytest.mark.slow
def test_real_tensorflow_starts_silently_with_its_settings_and_loads_keras_extras_on_use():
    script = """
from orchestrator.config.placement import DeviceSettings
from orchestrator.runtime.devices.device import use_device
with use_device(DeviceSettings("cpu", threads=1, cpu_replicas=2, deterministic=True)) as device:
    import tensorflow as tf
    from tensorflow.python.framework.config import is_op_determinism_enabled
    tf.function(lambda x: x * 2, jit_compile=True)(tf.ones(2))
    print(device.threads, device.strategy.num_replicas_in_sync, is_op_determinism_enabled())
print(is_op_determinism_enabled())

import keras, sys
assert not {"sklearn", "scipy.signal", "matplotlib"} & sys.modules.keys()
from keras.wrappers import SKLearnClassifier
from sklearn.base import BaseEstimator
assert issubclass(SKLearnClassifier, BaseEstimator)
assert keras.src.visualization.plot_image_gallery.plt.subplots.__module__ == "matplotlib.pyplot"
"""
    loud = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=loud, check=False
    )
    assert (done.stderr, done.stdout.split()) == ("", ["1", "2", "True", "False"])


def test_a_traced_function_may_be_called_inside_a_py_function():
    with use_device(DeviceSettings("cpu")):
        import tensorflow as tf

        inner = tf.function(lambda x: tf.reduce_sum(tf.matmul(x, x)) + tf.reduce_sum(tf.square(x)))
        outer = tf.function(lambda x: tf.py_function(lambda x: inner(x), [x], tf.float32), autograph=False)
        found = []
        caller = threading.Thread(target=lambda: found.append(float(outer(tf.ones([2, 2])))), daemon=True)
        caller.start()
        caller.join(60)
    assert found == [12]


@pytest.mark.parametrize(
    ("given", "mask"),
    [
        ({}, "-1"),
        ({"SLURM_CPUS_ON_NODE": "64"}, "GPU-1abc-def"),  # the whole node, at a site that schedules no GPUs
        ({"SLURM_JOB_GPUS": "2", "CUDA_VISIBLE_DEVICES": "GPU-2abc-def"}, "GPU-2abc-def"),
    ],
)
def test_a_slurm_job_takes_no_gpu_of_another_job(tf, monkeypatch, given, mask):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    job = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1", "SLURM_CPUS_ON_NODE": "4"}
    with mock.patch.dict(os.environ, job | given):
        with use_device(DeviceSettings()) as device:
            assert (tf.mask, len(device.cards)) == (mask, mask != "-1")
        if mask == "-1":
            with pytest.raises(UserError, match="--gpus-per-node=1"), use_device(DeviceSettings("gpu")):
                pass
