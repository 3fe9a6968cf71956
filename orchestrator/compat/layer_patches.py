"""Patches of what Keras's recurrent layers and dropout compute with."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from orchestrator.compat import features
from orchestrator.compat.patches import Patches


def intercept_recurrence(patches: Patches, loop: Callable) -> None:
    """Send the loop of each recurrent layer to `loop(keras_loop, layer, ...)`, if this Keras allows that."""
    if features.QUICK_RECURRENCE.is_usable():
        patches.intercept(keras.layers.RNN, "inner_loop", loop)


def intercept_cudnn(patches: Patches, loop: Callable) -> None:
    """Send GRU and LSTM layers to `loop` before they choose cuDNN, or else keep masked ones from cuDNN."""
    for kind in (keras.layers.GRU, keras.layers.LSTM):
        if features.MASKS_ON_A_GPU.is_usable():
            patches.intercept(kind, "inner_loop", loop)
        else:
            patches.intercept(kind, "call", _call_without_cudnn_if_masked)


def _call_without_cudnn_if_masked(
    call: Callable,
    layer: Any,
    sequences: Any,
    initial_state: Any = None,
    mask: Any = None,
    training: Any = False,
) -> Any:
    with Patches() as patches:
        if tf.nest.flatten(mask)[0] is not None:
            patches.replace(layer, "use_cudnn", False)
        return call(layer, sequences, initial_state, mask, training)


def use_philox_for_dropout(patches: Patches) -> None:
    """Make Philox the default under XLA too, whose own default takes eight times as long."""

    def dropout(
        original: Callable, x: Any, rate: Any, seed: Any, rng_alg: Any = None, *more: Any, **named: Any
    ) -> Any:
        return original(x, rate, seed, rng_alg or "philox", *more, **named)

    patches.intercept(tf.nn.experimental, "stateless_dropout", dropout)
