"""Rows of a tensor by their positions, with a gradient that is dense and stays on the device."""

import tensorflow as tf


def scatters_are_quick() -> bool:
    """Return False on a GPU, where a deterministic scatter copies its whole tensor to the host and back."""
    return not tf.config.list_logical_devices("GPU")


def rows_at(values: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """Gather as `tf.gather_nd` does. On a GPU the gradient is a sum over segments, and not a scatter."""
    if scatters_are_quick():
        return tf.gather_nd(values, positions)
    axes = positions.shape[-1]
    sizes = tf.shape(values, positions.dtype)
    places = positions[..., 0]
    for axis in range(1, axes):
        places = places * sizes[axis] + positions[..., axis]
    # The reshape also makes the gradient dense.
    rows = tf.gather(tf.reshape(values, tf.concat([[-1], sizes[axes:]], axis=0)), places)
    return tf.ensure_shape(rows, [*positions.shape[:-1], *values.shape[axes:]])
