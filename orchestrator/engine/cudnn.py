"""Make Keras's GRU and LSTM layers treat a mask on a GPU as they do on a CPU.

cuDNN refuses a wholly masked row, which is what an empty text becomes. It also gives zeros after a row's end,
where Keras's own loop repeats the last output. A run's stored graph has that loop, so a model that reads
those positions would predict from other values than it was trained on.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from orchestrator.compat import features


@contextlib.contextmanager
def masks_as_on_a_cpu() -> Iterator[None]:
    """Applies to the layers that are called or traced inside. Without a GPU it changes nothing."""
    with contextlib.ExitStack() as stack:
        for kind in (keras.layers.GRU, keras.layers.LSTM) if tf.config.list_logical_devices("GPU") else ():
            if not features.MASKS_ON_A_GPU.is_usable():
                stack.enter_context(mock.patch.object(kind, "call", _without_cudnn_under_a_mask(kind.call)))
                continue
            mended = functools.partialmethod(_inner_loop, kind.inner_loop)
            stack.enter_context(mock.patch.object(kind, "inner_loop", mended))
        yield


def _without_cudnn_under_a_mask(keras_call: Callable) -> Callable:
    @functools.wraps(keras_call)
    def call(layer: Any, *arguments: Any, **named: Any) -> Any:
        use_cudnn = layer.use_cudnn
        if tf.nest.flatten(named.get("mask"))[0] is not None:
            layer.use_cudnn = False
        try:
            return keras_call(layer, *arguments, **named)
        finally:
            layer.use_cudnn = use_cudnn

    return call


def _inner_loop(
    layer: Any, keras_loop: Callable, sequences: Any, initial_state: Any, mask: Any, training: bool = False
) -> Any:
    """Right whether or not Keras then chooses cuDNN."""
    if mask is None or not layer.use_cudnn or (mask := tf.nest.flatten(mask)[0]) is None:
        return keras_loop(layer, sequences, initial_state, mask, training)
    present = tf.reshape(tf.cast(mask, tf.bool), tf.shape(sequences)[:2])
    is_empty = ~tf.reduce_any(present, axis=1, keepdims=True)
    is_first = tf.range(tf.shape(present)[1]) == 0
    last, outputs, states = keras_loop(
        layer, sequences, initial_state, present | (is_empty & is_first), training
    )

    def unless(condition: tf.Tensor, otherwise: Any, values: tf.Tensor) -> tf.Tensor:
        return tf.where(condition, tf.cast(otherwise, values.dtype), values)

    states = [unless(is_empty, *pair) for pair in zip(tf.nest.flatten(initial_state), states, strict=True)]
    walked = tf.reverse(present, [1]) if layer.go_backwards else present
    last = unless(~walked[:, -1:] if layer.zero_output_for_mask else is_empty, 0, last)
    if layer.return_sequences:
        is_past_end = tf.cumsum(tf.cast(walked, tf.float32), axis=1, reverse=True) == 0
        outputs = unless(is_past_end[..., None], last[:, None], outputs)
    return last, outputs, states
