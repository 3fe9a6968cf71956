"""Predict one class for each row."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.data.fields import TARGET, Rows
from orchestrator.errors import UserError, did_you_mean
from orchestrator.tasks.base import Task, TaskSetup
from orchestrator.tasks.keras_objects import is_from_keras, make_loss, make_metrics, metric_value, row_losses
from orchestrator.tasks.logits import logits_of, sums_to_one
from orchestrator.tasks.sums import Measures, Sum, Tensors

_COUNTED_ROWS = 1_000_000
# With two classes, Keras's losses and metrics of these names want the probability of the second.
_BINARY_NAMES = (
    "binary",
    "auc",
    "precision",
    "recall",
    "positives",
    "negatives",
    "sensitivity",
    "specificity",
)


class Classification(Task):
    main_metric = "accuracy"
    higher_is_better = True

    def __init__(self, loss: Any = None, metrics: Any = None, class_weights: Any = None) -> None:
        self.loss = make_loss(loss) if loss else None
        self.metrics = make_metrics([name for name in metrics or [] if name not in ("accuracy", "acc")])
        self.class_weights = class_weights

    def build(self, setup: TaskSetup) -> None:
        if TARGET not in setup.fields or setup.fields[TARGET].kind != "class":
            raise UserError(
                "Classification needs a target of classes.\nSet data.target, with data.target_kind=class."
            )
        super().build(setup)
        self.classes = setup.fields[TARGET].sizes[0]
        self.weights = _weights(self.class_weights, setup.preprocessor.classes, setup.splits["train"])
        output = self.model(self.inputs(setup.example), training=False)
        shape = tuple(getattr(output, "shape", ()))
        is_one_unit = self.classes == 2 and bool(shape) and shape[1:] in ((1,), ())
        if shape[1:] != (self.classes,) and not is_one_unit:
            found = f"shape {(None, *shape[1:])}" if shape else type(output).__name__
            raise UserError(
                f"The model gives {found}, and the data has {self.classes} classes.\n"
                f"End it in {self.classes} units; an argument named outputs receives that number."
            )
        self.is_distribution = len(shape) == 2 and sums_to_one(output)

    def measure(self, batch: Tensors, seed: tf.Tensor, training: bool) -> Measures:
        output = self.model(self.inputs(batch), training=training)
        logits, true = self._logits(output), batch[TARGET]
        # A batch step such as mixup may turn the classes into distributions.
        soft = true if true.shape.rank == 2 else None
        true = true if soft is None else tf.argmax(soft, axis=1, output_type=tf.int32)
        if self.loss:
            losses = row_losses(self.loss, *self._arguments(self.loss, true, logits, output, soft))
        elif soft is None:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(true, logits)
        else:
            losses = tf.nn.softmax_cross_entropy_with_logits(tf.cast(soft, tf.float32), logits)
        if training and self.weights is not None:
            losses *= tf.gather(self.weights, true)
        predicted = tf.argmax(logits, axis=1, output_type=true.dtype)
        measures = {
            "loss": Sum.of(losses),
            "accuracy": Sum.of(predicted == true),
            "predicted": predicted,
            "true": true,
        }
        return measures | ({"logits": logits, "output": output} if self.metrics else {})

    def scores(self, means: Tensors, rows: Tensors) -> Tensors:
        return means | {
            name: metric_value(metric, *self._arguments(metric, rows["true"], rows["logits"], rows["output"]))
            for name, metric in self.metrics.items()
        }

    def predict(self, batch: Tensors) -> Tensors:
        return {"probabilities": tf.nn.softmax(self._logits(self.model(self.inputs(batch), training=False)))}

    def _logits(self, output: tf.Tensor) -> tf.Tensor:
        logits = logits_of(output, self.is_distribution)
        if logits.shape[1:] == (self.classes,):
            return logits
        return tf.pad(tf.reshape(logits, [-1, 1]), [[0, 0], [1, 0]])  # one unit for two classes

    def _arguments(
        self,
        function: Callable,
        true: tf.Tensor,
        logits: tf.Tensor,
        output: tf.Tensor,
        soft: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The targets and predictions in the form that this loss or metric wants."""
        if not is_from_keras(function):
            if output.shape[1:] != (self.classes,):  # one unit: a (rows,) target would broadcast against it
                return tf.reshape(tf.cast(true, output.dtype), tf.shape(output)), output
            return true if soft is None else soft, output
        name = getattr(function, "__name__", type(function).__name__).lower()
        settings = (
            function.get_config() if hasattr(function, "get_config") else getattr(function, "keywords", {})
        )
        from_logits = settings.get("from_logits", getattr(function, "_from_logits", False))
        predicted = logits if from_logits else keras.ops.softmax(logits)
        if name in ("accuracy", "iou", "meaniou"):
            return true, tf.argmax(logits, axis=1)
        if "sparse" in name or "generalized" in name:
            return true, logits if "generalized" in name else predicted
        one_hot = tf.one_hot(true, self.classes) if soft is None else soft
        is_binary = any(word in name for word in _BINARY_NAMES) and settings.get("class_id") is None
        if self.classes == 2 and is_binary:
            margin = logits[:, 1:] - logits[:, :1]
            return one_hot[:, 1:], margin if from_logits else keras.ops.sigmoid(margin)
        return one_hot, predicted


def _weights(choice: Any, classes: list[str], train: Rows) -> np.ndarray | None:
    if choice is None:
        return None
    if choice == "balanced":
        counts = np.zeros(len(classes))
        sample = np.arange(len(train))
        if len(sample) > _COUNTED_ROWS:
            sample = np.sort(np.random.RandomState(0).randint(len(train), size=_COUNTED_ROWS))
        for rows in np.array_split(sample, -(-len(sample) // 1024)):
            counts += np.bincount(train.take(rows)[TARGET], minlength=len(classes))
        choice = counts.sum() / (len(classes) * np.maximum(counts, 1))
    elif isinstance(choice, dict):
        by_label = {str(label): weight for label, weight in choice.items()}
        for label in by_label.keys() - set(classes):
            raise UserError(
                f"task.class_weights names {label}, which is not a class. {did_you_mean(label, classes)}"
            )
        choice = [by_label.get(label, 1.0) for label in classes]
    if len(choice) != len(classes):
        raise UserError(
            f"task.class_weights has {len(choice)} weights for {len(classes)} classes: {', '.join(classes)}."
        )
    return np.asarray(choice, np.float32)
