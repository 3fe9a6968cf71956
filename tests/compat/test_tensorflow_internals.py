"""The private parts of TensorFlow that we use. A failure here means that TensorFlow has changed them."""

import inspect
import os

import pytest
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import config

from orchestrator.compat import tensorflow as compat
from orchestrator.compat.tf_data import last_batch_size


def test_the_runtime_has_started_once_an_operation_has_run():
    tf.zeros(1) + 1
    assert compat.runtime_has_started()


def test_onednn_is_reported_as_the_switch_asks():
    uses_onednn, switch = compat.uses_onednn(), os.environ.get("TF_ENABLE_ONEDNN_OPTS")
    assert switch is None or uses_onednn == (switch == "1")


def test_op_determinism_ends_with_its_block():
    with compat.deterministic_ops():
        assert config.is_op_determinism_enabled()
    assert not config.is_op_determinism_enabled()


def test_a_replicas_copy_leads_to_its_mirrored_variable():
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        mirrored = tf.Variable(1.0)
    plain = tf.Variable(1.0)
    assert compat.mirrored_variable_of(mirrored.values[0]) is mirrored
    assert compat.mirrored_variable_of(plain) is plain


def test_a_traced_function_runs_on_another_variable():
    traced_with, other = tf.Variable(2.0), tf.Variable(5.0)
    function = tf.function(lambda x: x * traced_with, autograph=False).get_concrete_function(
        tf.TensorSpec([])
    )
    assert compat.call_with_captures(function, [tf.constant(3.0)], [other.handle]) == 15


def test_a_function_of_a_graph_def_can_be_registered_twice():
    function = tf.function(lambda: tf.constant(1), autograph=False).get_concrete_function()
    definition = type(function.function_def).FromString(function.function_def.SerializeToString())
    definition.signature.name = "registered_by_a_test"
    compat.register_function(definition)
    compat.register_function(definition)
    assert context.context().has_function("registered_by_a_test")


def test_a_py_function_node_leads_to_its_python_function():
    def callback():
        return 1.0

    function = tf.function(lambda: tf.py_function(callback, [], tf.float32), autograph=False)
    (node,) = (
        node for node in function.get_concrete_function().graph.as_graph_def().node if "token" in node.attr
    )
    assert inspect.unwrap(compat.python_callback(node)) is callback


def test_a_line_that_autograph_generated_leads_to_the_line_as_written():
    def failing():
        return [][0]

    converted = tf.autograph.to_graph(failing)
    with pytest.raises(IndexError) as caught:
        converted()
    frame = next(entry for entry in caught.traceback if "__autograph_generated_file" in str(entry.path))
    origins = compat.autograph_origins(str(frame.path), frame.lineno + 1)
    assert (__file__, failing.__code__.co_firstlineno + 1) in origins


def test_a_datasets_batch_size_is_found_behind_later_steps():
    batched = tf.data.Dataset.range(9).batch(4).prefetch(1)
    assert (last_batch_size(batched), last_batch_size(batched.unbatch())) == (4, None)
