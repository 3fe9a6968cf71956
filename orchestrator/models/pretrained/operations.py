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
    """Apply the layer to [tokens, width], computing in float32."""

    def forward(exact: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[tf.Tensor, Any]:
        centred = exact - tf.reduce_mean(exact, 1, keepdims=True)
        factor = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), 1, keepdims=True) + layer.epsilon)
        standard = centred * factor

        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            along = upstream * standard
            averager = gamma[:, None] / gamma.shape[0]
            inner = upstream * gamma - tf.matmul(upstream, averager) - standard * tf.matmul(along, averager)
            return inner * factor, tf.reduce_sum(along, 0), tf.reduce_sum(upstream, 0)

        return tf.nn.bias_add(standard * gamma, beta), gradient

    weights = (value_of(each, tf.float32) for each in (layer.gamma, layer.beta))
    return tf.cast(applied(forward, training, tf.cast(values, tf.float32), *weights), values.dtype)


def gelu(values: tf.Tensor, training: bool) -> tf.Tensor:
    """Apply the exact GELU."""
    if not training:  # LiteRT has no Erf, and knows GELU only in this spelling
        return values * 0.5 * (tf.math.erf(values * math.sqrt(0.5)) + 1)

    def forward(values: tf.Tensor) -> tuple[tf.Tensor, Any]:
        share = tf.math.erf(values * math.sqrt(0.5)) * 0.5 + 0.5
        slope = tf.exp(tf.square(values) * -0.5 - math.log(2 * math.pi) / 2) * values + share
        with tf.control_dependencies([slope]):  # so that only it stays in memory for the way back
            return values * share, lambda upstream: upstream * slope

    return applied(forward, training, values)


def kept_by(layer: keras.layers.Dropout, shape: tf.Tensor, training: bool) -> tuple[tf.Tensor | None, float]:
    """Return which values the layer keeps, or None for all, and their factor. It draws from its own seeds.

    Each random number decides on two values, which halves their cost.
    """
    cut = round(layer.rate * _SHORTS)
    if not (training and cut):
        return None, 1.0
    seed = tf.cast(layer.seed_generator.next(), tf.int64)
    size = tf.reduce_prod(shape)
    bits = tf.random.stateless_uniform([(size + 1) // 2], seed, None, None, tf.int32, alg="philox")
    shorts = tf.reshape(tf.reshape(tf.bitcast(bits, tf.int16), [-1])[:size], shape)
    return shorts >= cut - _SHORTS // 2, _SHORTS / (_SHORTS - cut)


def dropped(layer: keras.layers.Dropout, values: tf.Tensor, training: bool) -> tf.Tensor:
    kept, factor = kept_by(layer, tf.shape(values), training)
    if kept is None:
        return values

    def masked(values: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([values]):  # so that only a byte for each value waits for the way back
            return tf.cast(kept, values.dtype) * values * factor

    return applied(lambda values: (masked(values), masked), training, values)


def applied(forward: Any, training: bool, *tensors: tf.Tensor) -> tf.Tensor:
    """Call `forward`, which gives a result and its gradient. For prediction only the result is traced."""
    if training:
        return tf.custom_gradient(forward)(*tensors)
    return forward(*tensors)[0]
