"""A dense network."""

from collections.abc import Sequence

import keras

from orchestrator.models.features import Chain, Features


def mlp(
    outputs: int,
    hidden: Sequence[int] = (128, 64),
    dropout: float = 0.0,
    batch_norm: bool = False,
    l2: float = 0.0,
    vocabulary_size: int = 0,
) -> keras.Model:
    return Chain(
        [Features(vocabulary_size), *dense_head(outputs, hidden, dropout, batch_norm, l2)], name="mlp"
    )


def dense_head(
    outputs: int, hidden: Sequence[int], dropout: float, batch_norm: bool = False, l2: float = 0.0
) -> list[keras.Layer]:
    """Hidden layers named hidden_0, hidden_1, ..., then a linear one named output."""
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
