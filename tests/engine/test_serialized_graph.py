"""A function is the same after either way out of its process: as a stored graph, or sent to a worker."""

import numpy as np
import pytest
import tensorflow as tf

from orchestrator.engine.serialized_graph import NotStorable
from orchestrator.engine.workers.portable import PortableFunction, variable_values
from orchestrator.errors import UserError
from orchestrator.inference.stored_function import StoredFunction, store_function


def table(keys, values, default):
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def test_tables_of_different_types_are_told_apart_also_in_a_called_function():
    ids = table(["oak", "elm"], tf.constant([3, 7], tf.int64), -1)
    heights = table(tf.constant([3, 7], tf.int64), [40.0, 35.0], 0.0)
    scale = tf.Variable(2.0)
    offset = tf.constant(0.5)
    height_of = tf.function(heights.lookup, autograph=False)

    @tf.function(autograph=False)
    def measure(names):
        return {"height": height_of(ids.lookup(names)) * scale + offset}

    traced = measure.get_concrete_function(tf.TensorSpec([None], tf.string))
    names = tf.constant(["elm", "fir", "oak"])
    stored = StoredFunction(*store_function(traced, {}), None)
    copies = {key: tf.Variable(value) for key, value in variable_values(traced)}
    sent = PortableFunction.of(traced).loaded(copies)

    np.testing.assert_array_equal(stored(names)["height"], [70.5, 0.5, 80.5])
    np.testing.assert_array_equal(sent([names])[0], [70.5, 0.5, 80.5])


def test_another_kind_of_resource_is_refused():
    ids = table(["oak"], [3], -1)
    names = iter(tf.data.Dataset.from_tensors("oak"))
    traced = tf.function(lambda: {"id": ids.lookup(next(names))}, autograph=False).get_concrete_function()

    with pytest.raises(NotStorable, match="neither a variable nor a look-up table"):
        store_function(traced, {})
    with pytest.raises(UserError, match="neither a variable nor a look-up table"):
        PortableFunction.of(traced)
