"""Without a private name, the features for GPUs and XLA give way with one line, or stop with the cause."""

import contextlib
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from orchestrator.compat import features, tensorflow_devices
from orchestrator.compat.patches import Patches
from orchestrator.compat.process_environment import variables_translated
from orchestrator.compat.tensorflow_sums import order_sums
from orchestrator.engine.cudnn import masks_as_on_a_cpu
from orchestrator.engine.fast_paths.placement import without_round_trips
from orchestrator.engine.xla_tracing import under_xla
from orchestrator.errors import UserError
from tests.compat.hiding import hidden
from tests.runtime.devices.imitation import imitate_cudnn


def follow_devices():
    with Patches() as patches:
        tensorflow_devices.before_listing_devices(patches, list)
        tensorflow_devices.around_start(patches, contextlib.nullcontext)
        return len(tf.config.list_logical_devices("CPU"))


def add_in_order():
    order_sums(True)
    try:
        return float(tf.function(lambda: tf.add_n([1.0, 2.0, 3.0]), autograph=False)())
    finally:
        order_sums(False)


def take_a_gradient():
    def gradient(values):
        with without_round_trips(), tf.GradientTape() as tape:
            tape.watch(values)
            mean = tf.reduce_mean(values * tf.random.stateless_normal([4], [1, 2]))
            return tape.gradient(mean, values)

    return tf.function(gradient, [tf.TensorSpec([None])], autograph=False)(tf.ones(4)).numpy().tolist()


def compile_a_nested_function():
    double = tf.function(lambda value: 2 * value, autograph=False)
    return float(under_xla(double)(tf.constant(3.0)))


def start_a_child():
    with variables_translated(["MASK"], lambda _: {"MASK": "translated"}):
        os.environ["MASK"] = "written"
        try:
            return subprocess.check_output(
                [sys.executable, "-S", "-c", "import os; print(os.getenv('MASK'))"]
            )
        finally:
            del os.environ["MASK"]


USES = {
    features.DETERMINISM_STATE: tensorflow_devices.is_deterministic,
    features.DEVICE_LISTING: follow_devices,
    features.RUNTIME_START: follow_devices,
    features.GRAPPLER_OPTIONS: add_in_order,
    features.KEYS_ON_DEVICE: take_a_gradient,
    features.GRADIENT_OVERRIDES: take_a_gradient,
    features.NESTED_XLA_TRACES: compile_a_nested_function,
    features.CHILD_ENVIRONMENTS: start_a_child,
}


@pytest.mark.parametrize(
    ("feature", "name"), [pytest.param(feature, name, id=name) for feature in USES for name in feature.names]
)
def test_without_one_name_a_use_gives_the_same_with_one_line(feature, name, capsys):
    expected = USES[feature]()
    with hidden(name):
        assert [USES[feature](), USES[feature]()] == [expected, expected]
    os.unsetenv("MASK")
    assert capsys.readouterr().err.count(f"has no {name.replace(':', '.')}, so {feature.without}.") == 1


@pytest.mark.parametrize("name", features.RUNTIME_START.names)
def test_a_cap_on_memory_that_cannot_be_set_stops_with_the_cause(name):
    with hidden(name), Patches() as patches, pytest.raises(UserError, match="cannot cap their memory"):
        tensorflow_devices.start_before_sessions(patches)


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize("kind", [keras.layers.GRU, keras.layers.LSTM])
def test_without_its_loop_a_masked_layer_gives_the_cpus_outputs_and_others_keep_cudnn(
    kind, monkeypatch, capsys
):
    values = tf.constant(np.random.default_rng(0).normal(size=(3, 4, 2)), tf.float32)
    mask = tf.sequence_mask([4, 2, 0])
    layer = kind(3, return_sequences=True)
    on_cpu = layer(values, mask=mask)
    calls = imitate_cudnn(monkeypatch)

    with hidden(*features.MASKS_ON_A_GPU.names), masks_as_on_a_cpu():
        np.testing.assert_array_equal(layer(values, mask=mask), on_cpu)
        np.testing.assert_array_equal(layer.call(values, None, mask, False), on_cpu)
        assert not calls
        layer(values)

    assert calls
    assert capsys.readouterr().err.count(features.MASKS_ON_A_GPU.without) == 1
