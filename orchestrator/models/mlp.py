"""A dense network over any mix of inputs, and its parts, which the other models use too."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops


class Features(keras.Layer):
    """Flattens arrays and averages tokens' embeddings. Two texts add their difference and product."""

    def __init__(self, vocabulary_size: int = 0, width: int = 64) -> None:
        super().__init__(name="features")
        self.embedding = None
        if vocabulary_size:
            self.embedding = keras.layers.Embedding(vocabulary_size, width, name="embedding")
        self.flatten = keras.layers.Flatten()

    def build(self, _shapes: Any) -> None:
        if self.embedding is not None:
            self.embedding.build()

    def call(self, inputs: Any) -> Any:
        texts = []
        arrays = []
        for values in keras.tree.flatten(inputs):
            if self.embedding is not None and keras.backend.is_int_dtype(values.dtype):
                present = ops.cast(values != 0, self.compute_dtype)[..., None]
                total = ops.sum(self.embedding(values) * present, axis=1)
                texts.append(total / ops.maximum(ops.sum(present, axis=1), 1))
            else:
                arrays.append(self.flatten(ops.cast(values, self.compute_dtype)))
        if len(texts) == 2:
            texts += [ops.abs(texts[0] - texts[1]), texts[0] * texts[1]]
        parts = texts + arrays
        if len(parts) == 1:
            return parts[0]
        return ops.concatenate(parts, axis=1)


class Chain(keras.Model):
    """Layers in turn. Unlike `keras.Sequential`, it takes a dict of inputs and text of any length."""

    is_plain = True  # it scales no input, and ends in a linear layer

    def __init__(self, layers: list[keras.Layer], name: str) -> None:
        super().__init__(name=name)
        self.links = layers

    def build(self, _shapes: Any) -> None:
        """Each layer builds itself on its first call."""

    def call(self, values: Any) -> Any:
        for layer in self.links:
            values = layer(values)
        return values


def mlp(
    outputs: int,
    hidden: Sequence[int] = (128, 64),
    dropout: float = 0.0,
    batch_norm: bool = False,
    l2: float = 0.0,
    vocabulary_size: int = 0,
) -> keras.Model:
    layers = [Features(vocabulary_size), *dense_head(outputs, hidden, dropout, batch_norm, l2)]
    return Chain(layers, name="mlp")


def dense_head(
    outputs: int, hidden: Sequence[int], dropout: float, batch_norm: bool = False, l2: float = 0.0
) -> list[keras.Layer]:
    """Return hidden layers named hidden_0, hidden_1, ..., then a linear one named output."""
    regularizer = keras.regularizers.L2(l2) if l2 else None
    layers = []
    for index, units in enumerate(hidden):
        layers.append(
            keras.layers.Dense(units, "relu", kernel_regularizer=regularizer, name=f"hidden_{index}")
        )
        if batch_norm:
            layers.append(keras.layers.BatchNormalization(momentum=0.9, name=f"hidden_norm_{index}"))
        if dropout:
            layers.append(keras.layers.Dropout(dropout))
    return [*layers, keras.layers.Dense(outputs, name="output", dtype="float32")]
