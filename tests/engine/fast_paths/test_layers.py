import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.layers import GRU, LSTM, RNN, Bidirectional, GRUCell, SimpleRNN

from orchestrator.engine.fast_paths.layers import fast_layers

pytestmark = pytest.mark.filterwarnings("ignore:.*mask attached")

SEQUENCES = np.random.default_rng(0).normal(size=(4, 5, 3)).astype(np.float32)
# Whole, padded at the end, padded at the start with a gap, and empty.
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 1, 0, 1, 1], [0, 0, 0, 0, 0]], bool)
ALL = {"return_sequences": True, "return_state": True, "bias_initializer": "normal"}


def results(layer, way, mask=None, states=0, order=1, jit=False):
    """The outputs and their gradients, and whether Keras's own loop was traced."""
    first = [
        tf.constant(np.random.default_rng(index).normal(size=(4, 6)), tf.float32) for index in range(states)
    ]

    def step(sequences):
        sources = [sequences, *first, *(variable.value for variable in layer.trainable_variables)]
        with tf.GradientTape() as outer:
            outer.watch(sources)
            with tf.GradientTape() as tape:
                tape.watch(sources)
                outputs = tf.nest.flatten(layer(sequences, first or None, mask=mask, training=True))
                loss = sum(tf.reduce_sum(tf.sin(3 * output + 1)) for output in outputs)
            gradients = tape.gradient(loss, sources)
            penalty = tf.reduce_sum(gradients[0] ** 2)
        return outputs, gradients if order == 1 else outer.gradient(penalty, sources)

    layer.built or layer.build(SEQUENCES.shape)
    with way():
        function = tf.function(step, autograph=False, jit_compile=jit)
        traced = function.get_concrete_function(tf.TensorSpec(SEQUENCES.shape if jit else [None, None, 3]))
    before = [variable.numpy() for variable in layer.variables]
    values = tf.nest.flatten(traced(tf.constant(SEQUENCES)))
    for variable, value in zip(layer.variables, before, strict=True):
        variable.assign(value)
    is_quick = any(operation.type == "IdentityN" for operation in traced.graph.get_operations())
    return [np.asarray(tf.convert_to_tensor(value)) for value in values], is_quick


def assert_as_keras(layer, **options):
    expected, was_quick = results(layer, contextlib.nullcontext, **options)
    found, is_quick = results(layer, fast_layers, **options)
    assert not was_quick
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    return is_quick


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: GRU(6), {}),
        (lambda: GRU(6, **ALL), {"states": 1, "mask": MASK}),
        (lambda: GRU(6, "relu", dropout=0.5, go_backwards=True, **ALL), {"states": 1}),
        (lambda: LSTM(6, **ALL), {"states": 2}),
        (lambda: LSTM(6, go_backwards=True), {"states": 2, "mask": MASK}),
        (lambda: Bidirectional(LSTM(6, dropout=0.5, **ALL)), {"mask": MASK}),
        (lambda: RNN(GRUCell(6), zero_output_for_mask=True), {"mask": MASK}),
        (lambda: GRU(6, **ALL), {"states": 1, "order": 2}),
        (lambda: LSTM(6, **ALL), {"mask": MASK, "jit": True}),
    ],
)
def test_the_quick_loop_gives_keras_s_outputs_and_gradients(make, options):
    assert assert_as_keras(make(), **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: GRU(6, reset_after=False),
        lambda: LSTM(6, recurrent_dropout=0.5),
        lambda: LSTM(6, use_bias=False),
        lambda: SimpleRNN(6),
    ],
)
def test_other_cells_and_options_keep_keras_s_loop(make):
    assert not assert_as_keras(make())


def test_an_integer_sequence_is_taken_as_keras_takes_it():
    layer, ids = LSTM(6), tf.constant([[[1], [2], [3]]])
    expected = layer(ids)
    with fast_layers():
        np.testing.assert_allclose(tf.function(layer, autograph=False)(ids), expected, atol=1e-6)


@pytest.mark.parametrize("jit", [False, True])
def test_dropout_draws_the_mask_that_keras_draws_without_xla(jit):
    def dropped():
        return keras.random.dropout(tf.ones([8, 64]), 0.5, seed=3)

    expected = dropped()
    with fast_layers():
        np.testing.assert_array_equal(tf.function(dropped, autograph=False, jit_compile=jit)(), expected)
