"""Make Keras's GRU and LSTM layers treat a mask on a GPU as they do on a CPU.

cuDNN refuses a wholly masked row, which is what an empty text becomes. It also gives zeros after a row's end,
where Keras's own loop repeats the last output. A run's stored graph has that loop, so a model that reads
those positions would predict from other values than it was trained on.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from orchestrator.compat.layer_patches import intercept_cudnn
from orchestrator.compat.patches import Patches


@contextlib.contextmanager
def masks_as_on_a_cpu() -> Iterator[None]:
    """Mend the layers that are called or traced inside. Without a GPU this changes nothing."""
    with Patches() as patches:
        if tf.config.list_logical_devices("GPU"):
            intercept_cudnn(patches, _inner_loop)
        yield


def _inner_loop(
    keras_loop: Callable, layer: Any, sequences: Any, initial_state: Any, mask: Any, training: bool = False
) -> Any:
    """Run Keras's loop so that the result is right whether or not it chooses cuDNN."""
    first_mask = tf.nest.flatten(mask)[0]
    if first_mask is None or not layer.use_cudnn:
        return keras_loop(layer, sequences, initial_state, mask, training)
    present = tf.reshape(tf.cast(first_mask, tf.bool), tf.shape(sequences)[:2])
    is_empty = ~tf.reduce_any(present, axis=1, keepdims=True)
    is_first = tf.range(tf.shape(present)[1]) == 0
    never_empty = present | (is_empty & is_first)
    last, outputs, states = keras_loop(layer, sequences, initial_state, never_empty, training)

    states = [_where(is_empty, *pair) for pair in zip(tf.nest.flatten(initial_state), states, strict=True)]
    walked = present
    if layer.go_backwards:
        walked = tf.reverse(present, [1])
    ends_with_zero = is_empty
    if layer.zero_output_for_mask:
        ends_with_zero = ~walked[:, -1:]
    last = _where(ends_with_zero, 0, last)
    if layer.return_sequences:
        is_past_end = tf.cumsum(tf.cast(walked, tf.float32), axis=1, reverse=True) == 0
        outputs = _where(is_past_end[..., None], last[:, None], outputs)
    return last, outputs, states


def _where(condition: tf.Tensor, substitute: Any, values: tf.Tensor) -> tf.Tensor:
    return tf.where(condition, tf.cast(substitute, values.dtype), values)
