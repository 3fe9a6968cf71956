"""The model that `model=pretrained` builds: an `encoder`, and a `head` where the task has outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import keras
import tensorflow as tf

from orchestrator.config.checks import require
from orchestrator.data.presets.preset import Preset
from orchestrator.models.pretrained.backbones import build_backbone, weight_paths
from orchestrator.models.pretrained.encoders import ImageEncoder, TextEncoder


@dataclass(frozen=True)
class EncoderSetup:
    """What the run and its data say of the encoder. Without `loads_weights` a checkpoint must give them."""

    preset: Preset
    per_token: bool = False
    packs: bool = True
    loads_weights: bool = True


def pretrained(
    preset: str,
    setup: EncoderSetup,
    outputs: int | None = None,
    revision: str | None = None,
    pooling: str | None = None,
    dropout: float | None = None,
    head_rate: float = 1.0,
) -> "Pretrained":
    """Build the model. The config's `preset` and `revision` say where the files of `setup` are."""
    weights = []
    if setup.loads_weights:
        weights = weight_paths(setup.preset, preset, revision)
    require(not (pooling and setup.per_token), "model.pooling", pooling, "left out for tags")
    has_tokens = setup.preset.backbone != "ResNetBackbone"
    require(pooling != "cls" or has_tokens, "model.pooling", pooling, "mean or max for a ResNet")
    if setup.per_token:
        pooling = None
    elif not pooling:
        pooling = setup.preset.pooling
    return Pretrained(setup.preset, outputs, pooling, dropout, head_rate, setup.packs, weights)


@keras.saving.register_keras_serializable("orchestrator")
class Pretrained(keras.Model):
    """Takes one tensor of ids or pixels, or a dict of two texts.

    It also takes what `encode` gave in place of the first input, so that a frozen encoder runs only once.
    The head's output is multiplied by `head_rate`, which under Adam makes it learn that much faster.
    """

    is_plain = True  # it scales no input, and ends in a linear layer

    def __init__(
        self,
        preset: Preset,
        outputs: int | None,
        pooling: str | None,
        dropout: float | None = None,
        head_rate: float = 1.0,
        packs: bool = True,
        weights: Sequence[Path] = (),
    ) -> None:
        super().__init__(name="pretrained", autocast=False)
        self.preset = preset
        self.pooling = pooling
        self._head_rate = head_rate
        self._arguments = (outputs, pooling, dropout, head_rate, packs)
        backbone = build_backbone(preset, dropout, weights)
        if preset.pixels:
            self.encoder: Any = ImageEncoder(backbone, preset, pooling or "mean")
        else:
            self.encoder = TextEncoder(backbone, preset, pooling, packs)
        self.head = None
        if outputs:
            self.dropout = keras.layers.Dropout(dropout or 0, dtype="float32")
            # From zero, so that no gradient of random weights reaches the encoder.
            self.head = keras.layers.Dense(outputs, kernel_initializer="zeros", name="head", dtype="float32")
            self.head.build((None, self.encoder.width))
        self.built = True

    @property
    def is_frozen(self) -> bool:
        """Return whether no weight of the encoder is trained. It then runs without dropout."""
        return not self.encoder.trainable_weights

    def encode(self, inputs: Any, training: bool = False) -> tf.Tensor:
        """Return the encoder's float32 output. For text it is [rows, tokens, width], one token if pooled."""
        parts = list(inputs.values()) if isinstance(inputs, dict) else [inputs]
        encoded_rank = 2 if self.preset.pixels else 3
        if parts[0].shape.rank == encoded_rank:
            return parts[0]
        encoded = self.encoder(parts, training=bool(training) and not self.is_frozen)
        if self.pooling and not self.preset.pixels:
            return encoded[:, None]
        return encoded

    def call(self, inputs: Any, training: bool = False) -> tf.Tensor:
        values = self.encode(inputs, training)
        if self.pooling and not self.preset.pixels:
            values = values[:, 0]
        if self.head:
            return self.head(self.dropout(values, training=training)) * self._head_rate
        if self.preset.normalises:
            return tf.math.l2_normalize(values, axis=-1)
        return values

    def get_config(self) -> dict[str, Any]:
        return {"preset": self.preset.as_json(), "arguments": list(self._arguments)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(Preset.from_json(config["preset"]), *config["arguments"])
