"""What the built-in seq2seq models share: one embedding for questions, answers and the output layer."""

from typing import Any

import keras
import tensorflow as tf
from keras import ops

from orchestrator.models.lookup import rows_at


class TiedEmbedding(keras.Layer):
    """Ids to vectors, and with `reverse` vectors to logits. Sharing one table saves optimizer work."""

    def __init__(self, vocabulary_size: int, width: int) -> None:
        super().__init__(name="embedding")
        self.scale = width**0.5
        initializer = keras.initializers.RandomNormal(stddev=1 / self.scale)
        self.table = self.add_weight(shape=(vocabulary_size, width), initializer=initializer, name="table")
        self.bias = self.add_weight(shape=(vocabulary_size,), initializer="zeros", name="bias")

    def call(self, values: Any, reverse: bool = False) -> Any:
        table = ops.convert_to_tensor(self.table)
        if reverse:
            logits = tf.matmul(tf.reshape(values, [-1, table.shape[1]]), table, transpose_b=True) + self.bias
            return ops.reshape(logits, (*ops.shape(values)[:-1], table.shape[0]))
        # Unlike that of `gather`, this gradient is dense, and so is quick to add to the output layer's.
        return rows_at(table, values[..., None]) * self.scale


class EncoderDecoder(keras.Model):
    """Subclasses write `encode` and `decode`, as `orchestrator.tasks.seq2seq` describes them."""

    def __init__(self, vocabulary_size: int, width: int, dropout: float, name: str) -> None:
        super().__init__(name=name)
        self.embedding = TiedEmbedding(vocabulary_size, width)
        self.dropout = keras.layers.Dropout(dropout)

    def build(self, _shapes: Any) -> None:
        """Each layer builds itself on its first call."""

    def project(self, features: Any) -> Any:
        return self.embedding(features, reverse=True)

    def call(self, inputs: Any, training: bool = False) -> Any:
        """Return logits for every position of `(source, tokens)`, padding too, as `fit` wants them."""
        source, tokens = inputs
        features, _ = self.decode(tokens, self.encode(source, training), training)
        return self.project(features)


def attend(queries: Any, keys: Any, values: Any, allowed: Any) -> Any:
    """Compute scaled dot-product attention over the last two axes."""
    scores = tf.matmul(queries, keys, transpose_b=True) * queries.shape[-1] ** -0.5
    weights = tf.nn.softmax(ops.where(allowed, scores, ops.cast(-1e4, scores.dtype)))
    return ops.matmul(weights, values)
