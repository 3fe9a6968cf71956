"""The pretrained part of the model: ids or pixels in, and a vector for each row or each token out."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from orchestrator.compat.keras import backend_variable
from orchestrator.data.fields import PAD
from orchestrator.data.presets.preset import Preset
from orchestrator.models.pretrained.operations import dropped, normalised
from orchestrator.models.pretrained.packed import Packing, run_blocks


class TokenEmbedding(keras.Layer):
    """Trains only the rows of `trained`, as changes to a frozen table.

    No other row would get a gradient, but the optimizer would keep two copies of it and visit it each step.
    """

    def __init__(self, table: keras.layers.Embedding, trained: Sequence[int] | None) -> None:
        super().__init__(name="token_embedding")
        self.table = table
        self.changes = None
        if trained is not None:
            table.trainable = False
            self._slots = np.full(table.input_dim, -1, np.int32)
            self._slots[list(trained)] = np.arange(len(trained))
            self.changes = self.add_weight((len(trained), table.output_dim), "zeros", name="changes")
        self.built = True

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        vectors = _rows_of(self.table.embeddings, ids, self.compute_dtype)
        if self.changes is None:
            return vectors
        slots = tf.gather(self._slots, ids)
        changes = _rows_of(self.changes, tf.maximum(slots, 0), self.compute_dtype)
        return vectors + changes * tf.cast(slots >= 0, self.compute_dtype)[..., None]


class TextEncoder(keras.Layer):
    """Takes a list of one or two texts, as ids [rows, length]. Two are read as one sequence.

    With a `pooling` of None it gives [rows, length, width].
    """

    def __init__(self, backbone: keras.Model, preset: Preset, pooling: str | None, packs: bool) -> None:
        super().__init__(name="encoder")
        assert preset.tokenizer
        self._tokenizer = preset.tokenizer
        self._pooling = pooling
        self._packs = packs
        embeddings = getattr(backbone, "embeddings", backbone)
        self.token_embedding = TokenEmbedding(embeddings.token_embedding, preset.trained_tokens)
        self.position_embedding = embeddings.position_embedding
        self.segment_embedding = getattr(backbone, "segment_embedding", None)
        self.embeddings_layer_norm = backbone.embeddings_layer_norm
        self.embeddings_dropout = backbone.embeddings_dropout
        self.blocks = list(backbone.transformer_layers)
        self.width: int = backbone.hidden_dim
        self.built = True

    def call(self, texts: list[tf.Tensor], training: bool = False) -> tf.Tensor:
        ids, segments = self._joined([tf.cast(text, tf.int32) for text in texts])
        present = (ids != PAD) | (tf.range(tf.shape(ids)[1]) == 0)
        # Positions do not count the padding between two texts.
        positions = tf.cumsum(tf.cast(present, tf.int32), axis=1) - 1
        norm = self.embeddings_layer_norm
        dropout = self.embeddings_dropout
        if self._packs:
            packing = Packing.of(present)
            values = self._embedded(*map(packing.pack, (ids, positions, segments)))
            values = dropped(dropout, normalised(norm, values, training), training)
            values = packing.unpack(run_blocks(self.blocks, values, packing, training))
        else:
            values = dropout(norm(self._embedded(ids, positions, segments)), training=training)
            for block in self.blocks:
                values = block(values, padding_mask=present, training=training)
        return _pooled(tf.cast(values, tf.float32), tf.cast(present, tf.float32)[..., None], self._pooling)

    def _joined(self, texts: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the ids and segments of one sequence. The first text's padding stays between the two."""
        if len(texts) == 1:
            return texts[0], tf.zeros_like(texts[0])
        first, second = texts
        second = tf.concat([tf.zeros_like(second[:, :1]) + self._tokenizer.joint, second[:, 1:]], axis=1)
        segments = [tf.zeros_like(first), tf.zeros_like(second) + self._tokenizer.second_segment]
        return tf.concat([first, second], axis=1), tf.concat(segments, axis=1)

    def _embedded(self, ids: tf.Tensor, positions: tf.Tensor, segments: tf.Tensor) -> tf.Tensor:
        tokens = self._tokenizer.tokens
        values = self.token_embedding(tf.maximum(tf.where(ids > tokens, ids - tokens, ids) - 1, 0))
        values += _rows_of(self.position_embedding.position_embeddings, positions, self.compute_dtype)
        if self.segment_embedding:
            segments = tf.minimum(segments, self.segment_embedding.input_dim - 1)
            values += _rows_of(self.segment_embedding.embeddings, segments, self.compute_dtype)
        return values


class ImageEncoder(keras.Layer):
    """Takes a list of one batch of images, from 0 to 255."""

    def __init__(self, backbone: keras.Model, preset: Preset, pooling: str) -> None:
        super().__init__(name="encoder", autocast=False)
        assert preset.pixels
        self._scale = np.array(preset.pixels.scale, np.float32)
        self._offset = np.array(preset.pixels.offset, np.float32)
        self._pooling = pooling
        self.backbone = backbone
        self.width: int = backbone.output_shape[-1]
        self.built = True

    def call(self, images: list[tf.Tensor], training: bool = False) -> tf.Tensor:
        values = self.backbone(tf.cast(images[0], tf.float32) * self._scale + self._offset, training=training)
        values = tf.cast(values, tf.float32)
        if self._pooling == "cls":
            return values[:, 0]
        reduce = tf.reduce_mean if self._pooling == "mean" else tf.reduce_max
        return reduce(values, list(range(1, values.shape.rank - 1)))


def _rows_of(table: keras.Variable, indices: tf.Tensor, dtype: str) -> tf.Tensor:
    """Gather, and only then cast: under mixed precision Keras would cast the whole table."""
    return tf.cast(tf.gather(tf.convert_to_tensor(backend_variable(table)), indices), dtype)


def _pooled(values: tf.Tensor, present: tf.Tensor, pooling: str | None) -> tf.Tensor:
    if pooling is None:
        return values * present
    if pooling == "cls":
        return values[:, 0]
    if pooling == "max":
        return tf.reduce_max(values * present + (present - 1) * 1e9, axis=1)
    return tf.reduce_sum(values * present, axis=1) / tf.reduce_sum(present, axis=1)
