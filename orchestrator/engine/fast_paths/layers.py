"""Quicker recurrent layers, convolutions and dropout, for a training step on a CPU."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from orchestrator.compat import features
from orchestrator.engine.fast_paths import convolution, recurrence


@contextlib.contextmanager
def fast_layers() -> Iterator[None]:
    """Applies to what is traced inside. The layers are unchanged, so an export has Keras's own code."""
    if tf.config.list_logical_devices("GPU"):
        yield
        return
    stock_dropout = tf.nn.experimental.stateless_dropout

    def dropout(x: Any, rate: Any, seed: Any, rng_alg: Any = None, *more: Any, **named: Any) -> Any:
        # Philox is the default without XLA. XLA's own default takes eight times as long.
        return stock_dropout(x, rate, seed, rng_alg or "philox", *more, **named)

    with (
        _quick_recurrence(),
        mock.patch.object(tf.nn.experimental, "stateless_dropout", dropout),
        convolution.quick_gradients(),
    ):
        yield


def _quick_recurrence() -> contextlib.AbstractContextManager[Any]:
    if not features.QUICK_RECURRENCE.is_usable():
        return contextlib.nullcontext()
    keras_loop = keras.layers.RNN.inner_loop

    def inner_loop(layer: Any, sequences: Any, initial_state: Any, mask: Any, training: bool = False) -> Any:
        loop = recurrence.inner_loop if recurrence.is_supported(layer) else keras_loop
        return loop(layer, sequences, initial_state, mask, training)

    return mock.patch.object(keras.layers.RNN, "inner_loop", inner_loop)
