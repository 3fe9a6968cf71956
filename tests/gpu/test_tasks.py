"""Each built-in task trains on one card, as it does on the CPU."""

import math
from pathlib import Path

import pytest
import tensorflow as tf
from omegaconf import OmegaConf

from orchestrator.config.compose import compose
from orchestrator.store.tracking import tags
from tests.gpu.commands import in_one_process
from tests.gpu.kernels import on_the_host
from tests.gpu.tasks import TASKS, WITH_CUDNN, write_task_files
from tests.samples import write_samples

# The operations that may run on the host, each with its reason.
ON_THE_HOST = {"Const string": "the message of a check of shapes, in the sparse cross-entropy"}
SHORT = ["trainer.epochs=null", "trainer.max_steps=3", "trainer.log_every=1"]


@pytest.fixture
def samples(workdir):
    write_task_files(workdir)


def shortened(tasks, *overrides):
    return {name: [*task, *SHORT, *overrides] for name, task in tasks.items()}


def assert_trained_on_the_card(name, outcome):
    assert outcome.run.tags[tags.DEVICE].startswith("GPU 0"), name
    assert outcome.variable_devices == {"GPU:0"}, name
    assert outcome.host_operations <= ON_THE_HOST.keys(), name


def test_each_task_has_the_losses_of_the_cpu(gpus, samples):
    on_card = in_one_process(gpus, shortened(TASKS, "device=gpu"))
    on_cpu = in_one_process(gpus, shortened(TASKS, "device=cpu"), env={"CUDA_VISIBLE_DEVICES": "-1"})

    for name, outcome in on_card.items():
        assert_trained_on_the_card(name, outcome)
        tolerance = gpus.tolerance
        if "trainer.precision=mixed_bfloat16" in TASKS[name]:
            tolerance = max(tolerance, 2**-8)  # the type's own rounding
        assert outcome.losses == pytest.approx(on_cpu[name].losses, rel=tolerance), name


def test_the_recurrent_models_train_with_cudnn(gpus, workdir):
    write_samples(workdir)
    outcomes = in_one_process(gpus, shortened(WITH_CUDNN, "device=gpu"), trust_values=False)

    for name, outcome in outcomes.items():
        assert_trained_on_the_card(name, outcome)
        assert all(map(math.isfinite, outcome.losses.values())), name


@pytest.mark.slow
def test_every_built_in_task_is_among_them(samples):
    files = (Path(__file__).parents[2] / "conf/task").glob("*.yaml")
    built_in = {OmegaConf.load(file)["_target_"] for file in files}
    assert built_in == {compose(overrides).task["_target_"] for overrides in TASKS.values()}


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this build has no GPU kernels")
def test_the_check_finds_a_missing_kernel_a_missing_type_and_a_scatter_inside_a_loop():
    def body(values):
        values = tf.tensor_scatter_nd_add(values, [[0]], [1.0])
        return [values + tf.strings.to_number(tf.strings.as_string(tf.math.cumsum(tf.cast(values, tf.int8))))]

    loop = tf.function(
        lambda values: tf.while_loop(lambda each: each[0] < 9, body, [values]), autograph=False
    )
    assert on_the_host(loop.get_concrete_function(tf.zeros(2))) == {
        "AsString int8",
        "StringToNumber float32",
        "Cumsum int32 int8",
        "TensorScatterAdd float32 int32",
    }
