"""A step that is traced for a GPU computes what TensorFlow would. tests/gpu/ counts its copies."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

from orchestrator.engine.fast_paths.placement import without_round_trips

VALUES = np.random.default_rng(0).normal(size=(3, 5, 7)).astype(np.float32)
ANY_TEXT = tf.TensorSpec([None, None, 7])


def traced_in(context, function, *specs):
    def within(*arguments):
        with context():
            return function(*arguments)

    return tf.function(within, autograph=False).get_concrete_function(*specs)


@pytest.mark.parametrize("reduce", [tf.reduce_sum, tf.reduce_mean])
def test_the_gradients_of_sums_and_means_are_tensorflows(reduce):
    def gradients(values):
        found = []
        for axis in (None, 1, -1, [2, 0], []):
            for keepdims in (False, True):
                with tf.GradientTape() as tape:
                    tape.watch(values)
                    result = tf.sin(reduce(values, axis, keepdims))
                found.append(tape.gradient(result, values))
        return found

    ours = traced_in(without_round_trips, gradients, ANY_TEXT)
    stock = traced_in(contextlib.nullcontext, gradients, ANY_TEXT)

    assert "DynamicStitch" not in {each.type for each in ours.graph.get_operations()}
    # TensorFlow turns a division by a constant into a product, as it does for any mean of a known shape.
    np.testing.assert_allclose(ours(tf.constant(VALUES)), stock(tf.constant(VALUES)), rtol=2e-7)


def test_random_operations_draw_the_same_numbers_without_the_hosts_kernel():
    def draw(seed):
        return [
            tf.nn.experimental.stateless_dropout(VALUES, 0.5, seed),
            tf.random.stateless_normal(VALUES.shape, seed),
            tf.cast(tf.random.stateless_uniform(VALUES.shape, seed, 0, 9, tf.int32), tf.float32),
        ]

    ours = traced_in(without_round_trips, draw, tf.TensorSpec([2], tf.int32))

    assert "StatelessRandomGetKeyCounter" not in {each.type for each in ours.graph.get_operations()}
    for seed in ([1, 2], [-(2**31), 2**31 - 1]):
        np.testing.assert_array_equal(ours(tf.constant(seed)), draw(tf.constant(seed)))


def test_only_integers_that_come_from_the_host_are_placed_there():
    def compute(values, tokens):
        tf.reduce_prod(tf.shape(values), name="size")
        tf.reduce_any(tokens != 0, name="any_token")
        tf.reduce_max(tf.cast(tokens, tf.int64), name="widened")
        tf.argmax(values, name="predicted")
        tf.add(tf.constant(1), 2, name="constant")

    graph = traced_in(without_round_trips, compute, ANY_TEXT, tf.TensorSpec([None], tf.int32)).graph

    names = ["size", "any_token", "widened", "predicted", "constant"]
    assert [name for name in names if "CPU" in graph.get_operation_by_name(name).device] == names[:2]
