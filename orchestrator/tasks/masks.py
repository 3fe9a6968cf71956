"""Predict a class for each pixel."""

from typing import Any

import tensorflow as tf
from keras import layers

from orchestrator.compat.keras import layers_of
from orchestrator.config.checks import require_choice
from orchestrator.data.fields import TARGET
from orchestrator.errors import UserError, did_you_mean
from orchestrator.tasks.base import TaskSetup
from orchestrator.tasks.integers import widened
from orchestrator.tasks.model_graph import logits_of, sums_to_one
from orchestrator.tasks.one_model import OneModel
from orchestrator.tasks.sums import Measures, Sum, Tensors

_FLIP_AXES = {"vertical": 1, "horizontal": 2}
_MOVE_PIXELS = (
    layers.RandomFlip,
    layers.RandomRotation,
    layers.RandomTranslation,
    layers.RandomZoom,
    layers.RandomCrop,
    layers.RandomShear,
    layers.RandomPerspective,
    layers.RandomElasticTransform,
    layers.RandAugment,
    layers.MixUp,
    layers.CutMix,
    layers.AugMix,
)


class Segmentation(OneModel):
    """A task of masks.

    The model gives logits or probabilities for each pixel and class. Two classes may share a unit.
    """

    target_kind = "mask"
    main_metric = "mean_iou"
    higher_is_better = applies_weights = True

    def __init__(self, flips: list[str] | None = None, ignore_class: Any = None, **common: Any) -> None:
        super().__init__(**common)
        self.flips = flips or []
        self.ignore_class = ignore_class
        for flip in self.flips:
            require_choice("task.flips", flip, _FLIP_AXES)

    def build(self, setup: TaskSetup) -> None:
        output = self.build_model(setup)
        classes = setup.preprocessor.classes
        self._is_one_unit = len(classes) == 2 and tf.is_tensor(output) and output.shape[-1] == 1
        units = 1 if self._is_one_unit else len(classes)
        shape = (*setup.example[TARGET].shape[1:], units)
        self.require_shape(output, shape, "a number for each pixel and class", "Or use model=unet.")
        self._is_distribution = sums_to_one(output)
        for layer in layers_of(self.model):
            if isinstance(layer, _MOVE_PIXELS):
                raise UserError(
                    f"The layer {layer.name} moves the image's pixels, and would leave its mask behind.\n"
                    "Use 'task.flips=[horizontal]', or move image and target in data.batch_transform."
                )
        self._ignored = -1
        if self.ignore_class is not None:
            label = str(self.ignore_class)
            if label not in classes:
                raise UserError(f"task.ignore_class={label} is in no mask. {did_you_mean(label, classes)}")
            self._ignored = classes.index(label)

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        if training:
            batch = self._flipped(batch, seed)
        logits = self._logits(batch, training)
        true = widened(tf.cast(batch[TARGET], tf.int32))
        counted = true != self._ignored
        predicted = widened(self._classes(logits))
        losses = self.weighted(tf.nn.sparse_softmax_cross_entropy_with_logits(true, logits), batch)
        measures = {"loss": Sum.of(losses, counted), "accuracy": Sum.of(predicted == true, counted)}
        if training:
            return measures
        # One table for each batch, as all the pixels of a split would not fit in memory.
        classes = self.target.outputs
        counts = tf.math.unsorted_segment_sum(
            tf.cast(counted, tf.int64), true * classes + predicted, classes**2
        )
        return measures | {"confusion": tf.reshape(counts, [1, classes, classes])}

    def scores(self, means: Tensors, rows: Tensors) -> Tensors:
        counts = tf.cast(tf.reduce_sum(rows["confusion"], axis=0), tf.float64)
        shared = tf.linalg.diag_part(counts)
        union = tf.reduce_sum(counts, axis=0) + tf.reduce_sum(counts, axis=1) - shared
        return means | {
            "mean_iou": tf.cast(tf.reduce_mean(tf.boolean_mask(shared / union, union > 0)), tf.float32)
        }

    def predict(self, batch: Tensors) -> Tensors:
        return {"mask": self._classes(self._logits(batch, training=False))}

    def _logits(self, batch: Tensors, training: bool) -> tf.Tensor:
        logits = logits_of(self._model_output(batch, training), self._is_distribution)
        if self._is_one_unit:
            return tf.concat([tf.zeros_like(logits), logits], axis=3)
        return logits

    def _classes(self, logits: tf.Tensor) -> tf.Tensor:
        """Choose the likeliest of the classes that are not ignored."""
        barred = tf.one_hot(self._ignored, self.target.outputs, tf.float32.min, 0.0)
        return tf.argmax(logits + barred, axis=3, output_type=tf.int32)

    def _flipped(self, batch: Tensors, seed: tf.Tensor) -> Tensors:
        """Flip each image and its mask together, along each axis of `flips` with a chance of a half."""
        batch = dict(batch)
        for flip in self.flips:
            axis = _FLIP_AXES[flip]
            own_seed = tf.random.experimental.stateless_fold_in(seed, axis)
            chosen = tf.random.stateless_uniform(tf.shape(batch[TARGET])[:1], own_seed) < 0.5
            for name in ("image", TARGET):
                by_row = tf.reshape(chosen, [-1] + [1] * (batch[name].shape.rank - 1))
                batch[name] = tf.where(by_row, tf.reverse(batch[name], [axis]), batch[name])
        return batch
