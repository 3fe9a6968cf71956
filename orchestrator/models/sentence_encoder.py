"""One vector for a text: a weighted mean of its subword embeddings."""

from typing import Any

import keras
from keras import ops

from orchestrator.config.checks import require_at_least


class SentenceEncoder(keras.Model):
    """Wide random vectors are nearly orthogonal, so untrained it already measures shared subwords."""

    is_plain = True  # it scales no input, and ends in a linear layer

    def __init__(self, vocabulary_size: int, width: int = 256, dropout: float = 0.0) -> None:
        require_at_least("model.width", width, 1)
        super().__init__(name="sentence_encoder")
        initializer = keras.initializers.RandomNormal(stddev=0.1)
        self.embedding = keras.layers.Embedding(vocabulary_size, width, initializer, name="embedding")
        self.dropout = keras.layers.Dropout(dropout)

    def build(self, _shape: Any) -> None:
        self.embedding.build()

    def call(self, tokens: Any) -> Any:
        present = ops.cast(tokens != 0, self.compute_dtype)
        weights = present / ops.maximum(ops.sum(present, axis=1, keepdims=True), 1)
        return self.dropout(ops.matmul(weights[:, None, :], self.embedding(tokens))[:, 0])
