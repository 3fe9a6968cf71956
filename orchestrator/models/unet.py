"""A small U-Net, which gives a class for each pixel."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from orchestrator.errors import UserError
from orchestrator.models.mlp import Chain


class UNet(keras.Model):
    """Two convolutions for each entry of `filters` on the way down, and again on the way up."""

    is_plain = True  # it scales no input, and ends in a linear layer

    def __init__(
        self, outputs: int, input_shapes: Any, filters: Sequence[int] = (16, 32, 64), dropout: float = 0.0
    ) -> None:
        super().__init__(name="unet")
        if isinstance(input_shapes, dict) or len(input_shapes) != 3 or not filters:
            raise UserError(
                f"model=unet needs filters, and images. This data has rows of shape {input_shapes}."
            )
        self.down = [_block(count, f"down_{index}") for index, count in enumerate(filters)]
        self.up = [_block(count, f"up_{index}") for index, count in enumerate(reversed(filters[:-1]))]
        self.dropout = keras.layers.Dropout(dropout)
        self.head = keras.layers.Conv2D(outputs, 1, name="output", dtype="float32")

    def build(self, _shapes: Any) -> None:
        """Each layer builds itself on its first call."""

    def call(self, images: Any) -> Any:
        skipped = [self.down[0](images - 0.5)]
        for block in self.down[1:]:
            skipped.append(block(ops.max_pool(skipped[-1], 2, padding="same")))
        values = self.dropout(skipped.pop())
        for block, skip in zip(self.up, reversed(skipped), strict=True):
            doubled = ops.repeat(ops.repeat(values, 2, axis=1), 2, axis=2)
            values = block(ops.concatenate([doubled[:, : skip.shape[1], : skip.shape[2]], skip], axis=3))
        return self.head(values)


def _block(filters: int, name: str) -> keras.Model:
    layers = [
        keras.layers.Conv2D(
            filters,
            3,
            padding="same",
            activation="relu",
            kernel_initializer="he_normal",
            name=f"{name}_{index}",
        )
        for index in range(2)
    ]
    return Chain(layers, name=name)
