"""keras-hub's transformer blocks, computed on a batch's tokens without their padding.

All but attention treats each token alone, so the tokens of all rows stand in one matrix. The weights, the
dropout and the results are those of the block's own `call`.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import keras
import tensorflow as tf

from orchestrator.compat.keras_hub import parts_of


@dataclass(frozen=True)
class Packing:
    """Moves values between [rows, length] and [tokens]."""

    present: tf.Tensor  # bool [rows, length]
    places: tf.Tensor  # of each token, among all of [rows * length]
    tokens: tf.Tensor  # [rows, length]: the token at each place. At padding it is another token.

    @classmethod
    def of(cls, present: tf.Tensor) -> Self:
        """Each row must start with a token."""
        flat = tf.reshape(present, [-1])
        tokens = tf.cumsum(tf.cast(flat, tf.int32)) - 1
        return cls(present, tf.cast(tf.where(flat)[:, 0], tf.int32), tf.reshape(tokens, tf.shape(present)))

    def pack(self, values: tf.Tensor) -> tf.Tensor:
        """Of [rows, length]."""
        return tf.gather(tf.reshape(values, [-1]), self.places)

    def unpack(self, values: tf.Tensor) -> tf.Tensor:
        """Of [tokens, width]."""
        return tf.gather(values, self.tokens)


def run_blocks(blocks: list[keras.Layer], values: tf.Tensor, packing: Packing, training: bool) -> tf.Tensor:
    """[tokens, width] in and out."""
    attend = _Attention(packing, blocks[0].num_heads, values.dtype, training)
    for parts in map(parts_of, blocks):
        attended = _affine(
            attend(values, parts.attention, parts.scores_dropout), parts.attention.output_dense
        )
        values = normalised(
            parts.attention_norm, values + parts.attention_dropout(attended, training=training)
        )
        changes = parts.narrow(parts.widen(values))
        values = normalised(parts.output_norm, values + parts.output_dropout(changes, training=training))
    return values


def normalised(layer: keras.layers.LayerNormalization, values: tf.Tensor) -> tf.Tensor:
    """Over the last axis. The layer's own `call` takes only the rank that it was built for."""
    exact = tf.cast(values, tf.float32)
    centred = exact - tf.reduce_mean(exact, -1, keepdims=True)
    standard = centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + layer.epsilon)
    gamma, beta = (tf.cast(tf.convert_to_tensor(each), tf.float32) for each in (layer.gamma, layer.beta))
    return tf.cast(standard * gamma + beta, values.dtype)


class _Attention:
    """One gather pads the tokens and sorts them by head, where a transposition would copy them again."""

    def __init__(self, packing: Packing, heads: int, dtype: tf.DType, training: bool) -> None:
        self._heads, self._training = heads, training
        length, each_head = tf.shape(packing.present)[1], tf.range(heads)
        self._by_head = packing.tokens[:, None, :] * heads + each_head[:, None]  # [rows, heads, length]
        rows, columns = packing.places // length, packing.places % length
        self._by_token = (rows[:, None] * heads + each_head) * length + columns[:, None]  # [tokens, heads]
        self._present = tf.cast(packing.present, dtype)
        self._blocked = (self._present[:, None, None, :] - 1) * (3e4 if dtype == tf.float16 else 1e9)

    def __call__(self, values: tf.Tensor, layer: Any, dropout: keras.Layer) -> tf.Tensor:
        width = values.shape[-1]
        depth = width // self._heads
        query, key, value = (
            _affine(values, part) for part in (layer.query_dense, layer.key_dense, layer.value_dense)
        )
        query, key, value = (
            self._moved(tf.reshape(part, [-1, depth]), self._by_head, self._by_token, None)
            for part in (query * (1 / math.sqrt(depth)), key, value)
        )
        weights = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) + self._blocked)
        mixed = tf.reshape(tf.matmul(dropout(weights, training=self._training), value), [-1, depth])
        packed = self._moved(mixed, self._by_token, self._by_head, self._present[:, None, :, None])
        return tf.reshape(packed, [-1, width])

    def _moved(
        self, values: tf.Tensor, there: tf.Tensor, back: tf.Tensor, mask: tf.Tensor | None
    ) -> tf.Tensor:
        """Padding has no gradient, so a gather's gradient is the opposite gather, and needs no scatter."""
        if not self._training:
            return tf.gather(values, there)
        depth = values.shape[-1]

        @tf.custom_gradient
        def move(values: tf.Tensor) -> tuple[tf.Tensor, Any]:
            def gradient(upstream: tf.Tensor) -> tf.Tensor:
                returned = tf.gather(tf.reshape(upstream, [-1, depth]), back)
                return tf.reshape(returned if mask is None else returned * mask, [-1, depth])

            return tf.gather(values, there), gradient

        return move(values)


def _affine(values: tf.Tensor, dense: keras.layers.EinsumDense) -> tf.Tensor:
    kernel, bias = (tf.cast(tf.convert_to_tensor(each), values.dtype) for each in (dense.kernel, dense.bias))
    width = values.shape[-1]
    return tf.nn.bias_add(tf.matmul(values, tf.reshape(kernel, [width, width])), tf.reshape(bias, [width]))
