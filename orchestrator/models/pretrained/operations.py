"""The steps between a transformer's matrix products, with gradients written by hand.

On a CPU each elementwise operation is a pass over memory, and the derived gradients make twice as many.
"""

import math
from typing import Any

import keras
import tensorflow as tf

_SHORTS = 1 << 16


def value_of(variable: keras.Variable, dtype: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(variable), dtype)


def normalised(layer: keras.layers.LayerNormalization, values: tf.Tensor, training: bool) -> tf.Tensor:
    """Of [tokens, width], in float32."""

    def forward(exact: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[tf.Tensor, Any]:
        centred = exact - tf.reduce_mean(exact, 1, keepdims=True)
        factor = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), 1, keepdims=True) + layer.epsilon)
        standard = centred * factor

        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            along, averager = upstream * standard, gamma[:, None] / gamma.shape[0]
            inner = upstream * gamma - tf.matmul(upstream, averager) - standard * tf.matmul(along, averager)
            return inner * factor, tf.reduce_sum(along, 0), tf.reduce_sum(upstream, 0)

        return tf.nn.bias_add(standard * gamma, beta), gradient

    weights = (value_of(each, tf.float32) for each in (layer.gamma, layer.beta))
    return tf.cast(_applied(forward, training, tf.cast(values, tf.float32), *weights), values.dtype)


def gelu(values: tf.Tensor, training: bool) -> tf.Tensor:
    """The exact one."""

    def forward(values: tf.Tensor) -> tuple[tf.Tensor, Any]:
        share = tf.math.erf(values * math.sqrt(0.5)) * 0.5 + 0.5
        if not training:
            return values * share, None
        slope = tf.exp(tf.square(values) * -0.5 - math.log(2 * math.pi) / 2) * values + share
        with tf.control_dependencies([slope]):  # so that only it stays in memory for the way back
            return values * share, lambda upstream: upstream * slope

    return _applied(forward, training, values)


def dropped(layer: keras.layers.Dropout, values: tf.Tensor, training: bool) -> tf.Tensor:
    """From the layer's own seeds. Each random number decides on two values, which halves their cost."""
    cut = round(layer.rate * _SHORTS)
    if not (training and cut):
        return values
    seed, size = tf.cast(layer.seed_generator.next(), tf.int64), tf.size(values)
    bits = tf.random.stateless_uniform([(size + 1) // 2], seed, None, None, tf.int32, alg="philox")
    shorts = tf.reshape(tf.reshape(tf.bitcast(bits, tf.int16), [-1])[:size], tf.shape(values))
    mask = tf.cast(shorts >= cut - _SHORTS // 2, values.dtype) * (_SHORTS / (_SHORTS - cut))
    return _applied(lambda values: (values * mask, lambda upstream: upstream * mask), training, values)


def moved(values: tf.Tensor, there: tf.Tensor, back: tf.Tensor, mask: Any, training: bool) -> tf.Tensor:
    """The rows `there` of a matrix. The gradient is the gather `back` times `mask`, and needs no scatter."""
    width = values.shape[-1]

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        returned = tf.gather(tf.reshape(upstream, [-1, width]), back)
        return tf.reshape(returned if mask is None else returned * mask, [-1, width])

    return _applied(lambda values: (tf.gather(values, there), gradient), training, values)


def _applied(forward: Any, training: bool, *tensors: tf.Tensor) -> tf.Tensor:
    """`forward` gives its result and its gradient. A graph for prediction gets only plain operations."""
    return tf.custom_gradient(forward)(*tensors) if training else forward(*tensors)[0]
