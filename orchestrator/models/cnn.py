"""A small convolutional network."""

from collections.abc import Sequence
from typing import Any

import keras

from orchestrator.errors import UserError
from orchestrator.models.mlp import Chain, dense_head

_LARGEST_MAP = 8


def cnn(
    outputs: int,
    input_shapes: Any,
    filters: Sequence[int] = (32, 64),
    hidden: Sequence[int] = (128,),
    dropout: float = 0.0,
    batch_norm: bool = False,
) -> keras.Model:
    """Build a 3x3 convolution and a 2x2 pooling for each entry of `filters`, then dense layers."""
    if isinstance(input_shapes, dict) or len(input_shapes) != 3:
        raise UserError(
            f"model=cnn needs images, and this data has rows of shape {input_shapes}. Try model=mlp."
        )
    layers = []
    side = min(input_shapes[:2])
    for index, count in enumerate(filters):
        layers.append(keras.layers.Conv2D(count, 3, padding="same", name=f"conv_{index}"))
        # Pooling first leaves a quarter of the values to activate, and the maximum commutes with ReLU.
        if side > 1:
            layers.append(keras.layers.MaxPooling2D())
            side //= 2
        if batch_norm:
            layers.append(keras.layers.BatchNormalization(momentum=0.9, name=f"conv_norm_{index}"))
        layers.append(keras.layers.ReLU())
    if side >= 2 * _LARGEST_MAP:  # or large images would make the first dense layer huge
        layers.append(keras.layers.AveragePooling2D(side // _LARGEST_MAP))
    layers += [keras.layers.Flatten(), keras.layers.Dropout(dropout), *dense_head(outputs, hidden, dropout)]
    return Chain(layers, name="cnn")
