"""Derive the keys of stateless random operations on the device."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import random_ops_util


@contextlib.contextmanager
def keys_derived_on_device() -> Iterator[None]:
    """Apply to the stateless random operations that are traced inside. They draw the same numbers.

    By default a host kernel turns a seed into Philox's key and counter. Keras keeps its seeds on the GPU, so
    each dropout makes three copies. When it is asked for Philox by name, TensorFlow does the same arithmetic
    with ordinary operations. A TensorFlow without this private name keeps its default.
    """
    derive = getattr(random_ops_util, "_get_key_counter", None)
    if derive is None:
        yield
        return

    def derive_for_philox(seed: tf.Tensor, alg: Any) -> Any:
        if alg == tf.random.Algorithm.AUTO_SELECT.value:
            alg = tf.random.Algorithm.PHILOX.value
        return derive(seed, alg)

    random_ops_util._get_key_counter = derive_for_philox
    try:
        yield
    finally:
        random_ops_util._get_key_counter = derive
