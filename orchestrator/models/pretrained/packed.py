"""keras-hub's transformer blocks, computed on a batch's tokens without their padding.

All but attention treats each token alone, so the tokens of all rows stand in one matrix. The weights and
the results are those of the block's own `call`.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import keras
import tensorflow as tf

from orchestrator.compat.keras_hub import parts_of
from orchestrator.models.pretrained.operations import applied, dropped, gelu, kept_by, normalised, value_of


@dataclass(frozen=True)
class Packing:
    """Moves values between [rows, length] and [tokens]."""

    present: tf.Tensor  # bool [rows, length]
    places: tf.Tensor  # of each token, among all of [rows * length]
    tokens: tf.Tensor  # [rows, length]: the token at each place. At padding it is another token.

    @classmethod
    def of(cls, present: tf.Tensor) -> Self:
        """Find the tokens' places. Each row must start with a token."""
        flat = tf.reshape(present, [-1])
        tokens = tf.cumsum(tf.cast(flat, tf.int32)) - 1
        return cls(present, tf.cast(tf.where(flat)[:, 0], tf.int32), tf.reshape(tokens, tf.shape(present)))

    def pack(self, values: tf.Tensor) -> tf.Tensor:
        """Turn [rows, length] into [tokens]."""
        return tf.gather(tf.reshape(values, [-1]), self.places)

    def unpack(self, values: tf.Tensor) -> tf.Tensor:
        """Turn [tokens, width] into [rows, length, width]."""
        return tf.gather(values, self.tokens)


def run_blocks(blocks: list[keras.Layer], values: tf.Tensor, packing: Packing, training: bool) -> tf.Tensor:
    """Run the blocks on [tokens, width]."""
    attend = _PackedAttention(packing, blocks[0].num_heads, values.dtype, training)
    for parts in map(parts_of, blocks):
        changes = _affine(attend(values, parts.attention, parts.scores_dropout), parts.attention.output_dense)
        changes = dropped(parts.attention_dropout, changes, training)
        values = normalised(parts.attention_norm, values + changes, training)
        wide = _affine(values, parts.widen)
        if parts.widen.activation is keras.activations.gelu:
            wide = gelu(wide, training)
        else:
            wide = parts.widen.activation(wide)
        changes = dropped(parts.output_dropout, _affine(wide, parts.narrow), training)
        values = normalised(parts.output_norm, values + changes, training)
    return values


class _PackedAttention:
    """One gather pads the tokens and sorts them by head. Another undoes that, as padding has no gradient."""

    def __init__(self, packing: Packing, heads: int, dtype: tf.DType, training: bool) -> None:
        self._heads = heads
        self._training = training
        length = tf.shape(packing.present)[1]
        each_head = tf.range(heads)
        self._by_head = packing.tokens[:, None, :] * heads + each_head[:, None]  # [rows, heads, length]
        rows = packing.places // length
        columns = packing.places % length
        self._by_token = (rows[:, None] * heads + each_head) * length + columns[:, None]  # [tokens, heads]
        present = tf.cast(packing.present, dtype)
        self._present = present[:, None, :, None]
        huge = 3e4 if dtype == tf.float16 else 1e9
        self._blocked = (present[:, None, None, :] - 1) * huge

    def __call__(self, values: tf.Tensor, layer: Any, dropout: keras.layers.Dropout) -> tf.Tensor:
        query, key, value = (
            _affine(values, part) for part in (layer.query_dense, layer.key_dense, layer.value_dense)
        )
        depth = values.shape[-1] // self._heads

        def padded(packed: tf.Tensor) -> tf.Tensor:
            return tf.gather(tf.reshape(packed, [-1, depth]), self._by_head)

        def packed(padded: tf.Tensor) -> tf.Tensor:
            return tf.reshape(
                tf.gather(tf.reshape(padded, [-1, depth]), self._by_token), [-1, values.shape[-1]]
            )

        def forward(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tuple[tf.Tensor, Any]:
            weights = tf.nn.softmax(tf.matmul(padded(query), padded(key), transpose_b=True) + self._blocked)
            kept, factor = kept_by(dropout, tf.shape(weights), self._training)

            def thinned() -> tf.Tensor:
                if kept is None:
                    return weights
                return tf.cast(kept, weights.dtype) * weights

            def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
                # What is padded is made again here, as keeping it would double the memory of a step.
                with tf.control_dependencies([upstream]):
                    mixed = padded(upstream * factor) * self._present
                    shares = thinned()
                    pulls = tf.matmul(mixed, padded(value), transpose_b=True) * shares
                    scores = pulls - weights * tf.reduce_sum(pulls, -1, keepdims=True)
                    return (
                        packed(tf.matmul(scores, padded(key))),
                        packed(tf.matmul(scores, padded(query), transpose_a=True)),
                        packed(tf.matmul(shares, mixed, transpose_a=True)),
                    )

            return packed(tf.matmul(thinned(), padded(value))) * factor, gradient

        return applied(forward, self._training, query * (1 / math.sqrt(depth)), key, value)


def _affine(values: tf.Tensor, dense: Any) -> tf.Tensor:
    """Apply a dense layer without its activation, and with the axes of its heads merged."""
    kernel, bias = (value_of(each, values.dtype) for each in (dense.kernel, dense.bias))
    return tf.nn.bias_add(
        tf.matmul(values, tf.reshape(kernel, [values.shape[-1], -1])), tf.reshape(bias, [-1])
    )
