import keras
import tensorflow as tf

from orchestrator.analysis.graph import py_function_lines, stateful_random_ops


def traced(function):
    return tf.function(function).get_concrete_function(tf.ones((2, 3)))


def test_stateful_random_ops_are_found_inside_loops_and_nested_functions():
    shuffle = tf.function(tf.random.shuffle)

    def step(x):
        for _ in tf.range(3):
            x = shuffle(x) + tf.random.normal(())
        return x

    assert stateful_random_ops(traced(step)) == ["RandomShuffle", "RandomStandardNormal"]


def test_random_ops_whose_state_a_checkpoint_holds_are_not_named():
    dropout, generator = keras.layers.Dropout(0.5), tf.random.Generator.from_seed(0)

    def step(x):
        return dropout(x, training=True) + generator.normal(()) + tf.random.stateless_normal((), (1, 2))

    assert stateful_random_ops(traced(step)) == []


def double(x):
    return 2 * x


def test_a_callback_into_python_is_traced_back_to_its_function():
    def step(x):
        return tf.py_function(double, [x], tf.float32) + tf.numpy_function(double, [x], tf.float32)

    assert py_function_lines(traced(step)) == [(__file__, double.__code__.co_firstlineno)] * 2
    assert py_function_lines(traced(double)) == []
