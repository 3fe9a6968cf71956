"""Derive the keys of stateless random operations on the device."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from orchestrator.compat import features
from orchestrator.compat.patches import Patches


def derive_keys_on_device(patches: Patches) -> None:
    """Spare stateless random operations their copies to the host. They draw the same numbers.

    By default a host kernel turns a seed into Philox's key and counter. Keras keeps its seeds on the GPU, so
    each dropout makes three copies. When it is asked for Philox by name, TensorFlow does the same arithmetic
    with ordinary operations.
    """
    if features.KEYS_ON_DEVICE.is_usable():
        from tensorflow.python.ops import random_ops_util

        patches.intercept(random_ops_util, "_get_key_counter", _derive_for_philox)


def _derive_for_philox(original: Callable, seed: tf.Tensor, alg: Any) -> Any:
    if alg == tf.random.Algorithm.AUTO_SELECT.value:
        alg = tf.random.Algorithm.PHILOX.value
    return original(seed, alg)
