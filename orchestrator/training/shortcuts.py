"""Quicker ways to compute what Keras's own layers compute, for a training step on a CPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from orchestrator.training import recurrence


@contextlib.contextmanager
def cpu_shortcuts() -> Iterator[None]:
    """Applies to what is traced inside. The layers themselves are left as they are, and so export as ever."""
    if tf.config.list_logical_devices("GPU"):
        yield
        return
    keras_loop = keras.layers.RNN.inner_loop

    def inner_loop(layer: Any, sequences: Any, initial_state: Any, mask: Any, training: bool = False) -> Any:
        loop = recurrence.inner_loop if recurrence.is_supported(layer) else keras_loop
        return loop(layer, sequences, initial_state, mask, training)

    stock_dropout = tf.nn.experimental.stateless_dropout

    def dropout(x: Any, rate: Any, seed: Any, rng_alg: Any = None, *more: Any, **named: Any) -> Any:
        # Philox is the default without XLA. XLA's own default takes eight times as long.
        return stock_dropout(x, rate, seed, rng_alg or "philox", *more, **named)

    with (
        _replaced(keras.layers.RNN, "inner_loop", inner_loop),
        _replaced(tf.nn.experimental, "stateless_dropout", dropout),
    ):
        yield


@contextlib.contextmanager
def _replaced(owner: Any, name: str, substitute: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, substitute)
    try:
        yield
    finally:
        setattr(owner, name, original)
