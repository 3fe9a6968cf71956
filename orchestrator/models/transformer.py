"""A small pre-norm Transformer whose decoder caches its keys and values."""

from typing import Any

import keras
import numpy as np
from keras import ops

from orchestrator.config.checks import require, require_at_least
from orchestrator.models.encoder_decoder import EncoderDecoder, attend


class Attention(keras.Layer):
    def __init__(self, width: int, heads: int, name: str) -> None:
        super().__init__(name=name)
        self.width = width
        self.heads = heads
        self.query = keras.layers.Dense(width, name="query")
        self.key_and_value = keras.layers.Dense(2 * width, name="key_and_value")
        self.merge = keras.layers.Dense(width, name="merge")

    def build(self, _shape: Any) -> None:
        """Each layer builds itself on its first call."""

    def call(self, inputs: Any, entries: Any, allowed: Any) -> Any:
        """Attend to `entries`, from `key_and_value`. `allowed` broadcasts to [rows, queries, keys]."""
        keys, values = map(self._by_head, ops.split(entries, 2, axis=-1))
        mixed = attend(self._by_head(self.query(inputs)), keys, values, allowed[:, None])
        return self.merge(ops.reshape(ops.transpose(mixed, (0, 2, 1, 3)), ops.shape(inputs)))

    def _by_head(self, values: Any) -> Any:
        shape = (*ops.shape(values)[:2], self.heads, self.width // self.heads)
        return ops.transpose(ops.reshape(values, shape), (0, 2, 1, 3))


class TransformerBlock(keras.Layer):
    """Self-attention, in a decoder attention to the source, and a feed-forward layer."""

    def __init__(self, width: int, heads: int, units: int, dropout: float, decodes: bool, name: str) -> None:
        super().__init__(name=name)
        self.own = Attention(width, heads, "self_attention")
        self.cross = Attention(width, heads, "cross_attention") if decodes else None
        self.norms = [keras.layers.LayerNormalization() for _ in range(3 if decodes else 2)]
        self.expand = keras.layers.Dense(units, "relu", name="expand")
        self.shrink = keras.layers.Dense(width, name="shrink")
        self.dropout = keras.layers.Dropout(dropout)

    def build(self, _shape: Any) -> None:
        """Each layer builds itself on its first call."""

    def call(
        self, values: Any, allowed: Any, past: Any = None, memory: Any = None, present: Any = None
    ) -> tuple[Any, Any]:
        normed = self.norms[0](values)
        entries = self.own.key_and_value(normed)
        if past is not None:
            entries = ops.concatenate([past, entries], axis=1)
        values += self.dropout(self.own(normed, entries, allowed))
        if self.cross is not None:
            values += self.dropout(self.cross(self.norms[1](values), memory, present))
        return values + self.dropout(self.shrink(self.expand(self.norms[-1](values)))), entries


class Transformer(EncoderDecoder):
    def __init__(
        self,
        vocabulary_size: int,
        width: int = 128,
        depth: int = 2,
        heads: int = 4,
        units: int = 256,
        dropout: float = 0.0,
    ) -> None:
        for key, value in {"width": width, "depth": depth, "heads": heads, "units": units}.items():
            require_at_least(f"model.{key}", value, 1)
        require(width % heads == 0, "model.width", width, f"a multiple of model.heads ({heads})")
        super().__init__(vocabulary_size, width, dropout, name="transformer")
        self.width = width
        self.encoder = [
            TransformerBlock(width, heads, units, dropout, False, f"encoder_{n}") for n in range(depth)
        ]
        self.decoder = [
            TransformerBlock(width, heads, units, dropout, True, f"decoder_{n}") for n in range(depth)
        ]
        self.encoder_norm = keras.layers.LayerNormalization(name="encoder_norm")
        self.decoder_norm = keras.layers.LayerNormalization(name="decoder_norm")

    def encode(self, source: Any, training: bool = False) -> dict[str, Any]:
        present = (source != 0)[:, None, :]
        values = self._embed(source, ops.arange(ops.shape(source)[1]), training)
        for block in self.encoder:
            values, _ = block(values, present, training=training)
        values = self.encoder_norm(values)
        nothing = ops.zeros((ops.shape(source)[0], 0, 2 * self.width), values.dtype)
        memories = [block.cross.key_and_value(values) for block in self.decoder]  # type: ignore[union-attr]
        return {"present": present, "memories": memories, "pasts": [nothing] * len(memories)}

    def decode(
        self, tokens: Any, state: dict[str, Any], training: bool = False
    ) -> tuple[Any, dict[str, Any]]:
        start = ops.shape(state["pasts"][0])[1]
        seen = ops.arange(start + ops.shape(tokens)[1])
        values = self._embed(tokens, seen[start:], training)
        causal = seen[None, None, :] <= seen[None, start:, None]
        pasts = []
        for block, past, memory in zip(self.decoder, state["pasts"], state["memories"], strict=True):
            values, entries = block(values, causal, past, memory, state["present"], training=training)
            pasts.append(entries)
        return self.decoder_norm(values), state | {"pasts": pasts}

    def _embed(self, tokens: Any, positions: Any, training: bool) -> Any:
        """Embed the tokens. Sinusoids mark positions, so that no length is too long."""
        dimensions = np.arange(self.width)
        rates = (10_000.0 ** (-(dimensions // 2 * 2) / self.width)).astype("float32")
        phases = (dimensions % 2 * np.pi / 2).astype("float32")
        marks = ops.sin(ops.cast(positions, "float32")[:, None] * rates + phases)
        return self.dropout(self.embedding(tokens) + ops.cast(marks, self.compute_dtype), training=training)
