import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.layers import Conv1D, Conv2D, Conv2DTranspose

from orchestrator.engine.fast_paths import convolution
from orchestrator.engine.fast_paths.layers import fast_layers
from orchestrator.runtime.devices.ordered_sums import sums_in_force

SHAPE = (13, 15, 32)


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    monkeypatch.setattr(convolution, "has_only_avx2", lambda: True)
    monkeypatch.setattr(convolution, "uses_onednn", lambda: True)


class Scaled(Conv2D):
    def convolution_op(self, inputs, kernel):
        return super().convolution_op(inputs, 2 * kernel)


def gradients_of(layer, shape, way, order=1, jit=False, traced_shape=None):
    """With the number of matrix products that were traced."""
    images = np.random.default_rng(0).normal(size=(3, *shape)).astype("float32")
    layer.built or layer.build((None, *shape))
    variables = [variable.value for variable in layer.trainable_variables]

    def step(images):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(layer(images)))
            gradients = tape.gradient(loss, variables)
            penalty = tf.reduce_mean(gradients[0] ** 2) + tf.reduce_mean(gradients[-1] ** 2)
        return gradients if order == 1 else outer.gradient(penalty, variables)

    with way():
        function = tf.function(step, autograph=False, jit_compile=jit)
        traced = function.get_concrete_function(tf.TensorSpec([None, *(traced_shape or shape)]))
    return traced(images), sum(op.type == "MatMul" for op in traced.graph.get_operations())


def assert_as_in_keras(layer, shape=SHAPE, ordered_sums=True, **options):
    expected, _ = gradients_of(layer, shape, contextlib.nullcontext, **options)
    with sums_in_force(ordered_sums):
        found, products = gradients_of(layer, shape, fast_layers, **options)
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=2e-5 * np.abs(other).max())
    return products


@pytest.mark.parametrize(
    ("make", "shape", "options"),
    [
        (lambda: Conv2D(32, 3, padding="same", activation="tanh"), SHAPE, {}),
        (lambda: Conv2D(40, 3, padding="same", use_bias=False), (30, 9, 48), {}),
        (lambda: Conv2D(32, 3), (24, 27, 32), {}),
        (lambda: Scaled(32, 3, padding="same"), SHAPE, {}),
        (lambda: Conv2D(32, 3, padding="same"), SHAPE, {"order": 2}),
        (lambda: Conv2D(32, 3, padding="same"), SHAPE, {"jit": True}),
    ],
)
def test_the_products_give_kerass_gradients(make, shape, options):
    assert assert_as_in_keras(make(), shape, **options) >= 9


def test_a_transposed_convolution_gives_kerass_gradients():
    assert_as_in_keras(Conv2DTranspose(32, 3, padding="same"))


@pytest.mark.parametrize(
    ("make", "shape", "options"),
    [
        (lambda: Conv2D(32, 3, strides=2, padding="same"), SHAPE, {}),
        (lambda: Conv2D(32, 3, dilation_rate=2, padding="same"), (30, 30, 32), {}),
        (lambda: Conv2D(32, (3, 5), padding="same"), SHAPE, {}),
        (lambda: Conv2D(64, 3, groups=2, padding="same"), (13, 15, 64), {}),
        (lambda: Conv2D(32, 3), SHAPE, {}),
        (lambda: Conv2D(32, 3, padding="same"), (13, 15, 1), {}),
        (lambda: Conv2D(32, 3, padding="same", data_format="channels_first"), (32, 6, 32), {}),
        (lambda: Conv1D(32, 3, padding="same"), (40, 32), {}),
        (lambda: Conv2D(32, 3, padding="same"), SHAPE, {"traced_shape": (None, None, 32)}),
        (lambda: Conv2D(32, 3, padding="same"), SHAPE, {"ordered_sums": False}),
    ],
)
def test_other_convolutions_and_unordered_sums_keep_tensorflows_kernel(make, shape, options):
    assert assert_as_in_keras(make(), shape, **options) == 0


def test_a_processor_with_avx512_keeps_tensorflows_kernel(monkeypatch):
    monkeypatch.setattr(convolution, "has_only_avx2", lambda: False)
    assert assert_as_in_keras(Conv2D(32, 3, padding="same")) == 0


@pytest.mark.parametrize("has_only_avx2", [True, False])
def test_the_bias_is_summed_over_a_flat_tensor_only_inside(has_only_avx2, monkeypatch):
    monkeypatch.setattr(convolution, "has_only_avx2", lambda: has_only_avx2)

    def summed_rank():
        layer = keras.Sequential([keras.Input(SHAPE), Conv2D(4, 3)])

        def step():
            with tf.GradientTape() as tape:
                outputs = layer(tf.ones([2, *SHAPE]))
            return tape.gradient(outputs, layer.trainable_variables)

        operations = tf.function(step, autograph=False).get_concrete_function().graph.get_operations()
        return next(op.inputs[0].shape.rank for op in operations if op.type == "BiasAddGrad")

    with sums_in_force(ordered_sums=True):
        with fast_layers():
            assert summed_rank() == 2
        assert summed_rank() == 4
