"""A tagger of words: dilated convolutions over subwords."""

from typing import Any

import keras
from keras import ops

from orchestrator.errors import UserError

_DILATIONS = (1, 1, 2, 4, 8)


class Tagger(keras.Model):
    """Gives logits for each subword. Padding is kept at 0, so a sentence's batch does not change its tags."""

    is_plain = True  # it scales no input, and ends in a linear layer

    def __init__(
        self, outputs: int, vocabulary_size: int, width: int = 128, depth: int = 4, dropout: float = 0.2
    ) -> None:
        super().__init__(name="tagger")
        if not vocabulary_size:
            raise UserError("model=tagger needs a column of words. Set data.target_kind=tags.")
        self.embedding = keras.layers.Embedding(vocabulary_size, width, name="embedding")
        self.norms = [keras.layers.LayerNormalization(name=f"norm_{index}") for index in range(depth)]
        self.convolutions = [
            keras.layers.Conv1D(
                width,
                3,
                padding="same",
                dilation_rate=_DILATIONS[index % len(_DILATIONS)],
                activation="relu",
                name=f"conv_{index}",
            )
            for index in range(depth)
        ]
        self.dropout = keras.layers.Dropout(dropout)
        self.head = keras.layers.Dense(outputs, name="output", dtype="float32")

    def build(self, _shapes: Any) -> None:
        """Each layer builds itself on its first call."""

    def call(self, tokens: Any) -> Any:
        present = ops.cast(tokens != 0, self.compute_dtype)[..., None]
        values = self.embedding(tokens)
        for norm, convolution in zip(self.norms, self.convolutions, strict=True):
            values += convolution(self.dropout(norm(values)) * present)
        return self.head(self.dropout(values))
