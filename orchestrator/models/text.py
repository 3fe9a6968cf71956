"""A classifier of one or two texts over their mean subword embeddings."""

from collections.abc import Sequence

import keras

from orchestrator.models.mlp import Chain, Features, dense_head


def bag_of_subwords(
    outputs: int, vocabulary_size: int, width: int = 128, hidden: Sequence[int] = (), dropout: float = 0.0
) -> keras.Model:
    layers = [
        Features(vocabulary_size, width),
        keras.layers.Dropout(dropout),
        *dense_head(outputs, hidden, dropout),
    ]
    return Chain(layers, name="bag_of_subwords")
