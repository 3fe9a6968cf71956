"""Integers that stay on a GPU. TensorFlow slices, reshapes and compares int32 tensors on the host."""

import tensorflow as tf


def widened(values: tf.Tensor) -> tf.Tensor:
    """Return int32 values as int64 where there is a GPU. Anything else is returned as it is."""
    if values.dtype == tf.int32 and tf.config.list_logical_devices("GPU"):
        return tf.cast(values, tf.int64)
    return values
