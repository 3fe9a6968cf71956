"""How runs that started under the first conventions read a model's output. They keep these rules for good."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
import tensorflow as tf

from orchestrator.tasks.class_outputs import own_arguments
from orchestrator.tasks.keras_objects import is_from_keras, keras_name, settings_of
from orchestrator.tasks.logits import logits_of, two_columns
from orchestrator.tasks.number_outputs import NumberOutputs

_RELATIVE_LOSSES = ("percentage", "logarithmic", "poisson")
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


def first_number_outputs(loss: Callable) -> NumberOutputs:
    """The output is always standardised."""
    is_relative = any(word in type(loss).__name__.lower() for word in _RELATIVE_LOSSES)
    return NumberOutputs("standardised", loss_in_units=is_relative, exact_targets=False)


@dataclass(frozen=True)
class FirstClassOutputs:
    """Like `ClassOutputs`, but nearly every loss and metric of Keras gets a softmax."""

    classes: int
    is_distribution: bool

    def logits(self, output: tf.Tensor) -> tf.Tensor:
        return two_columns(logits_of(output, self.is_distribution), self.classes)

    def probabilities(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax(logits)

    def arguments(
        self,
        function: Callable,
        true: tf.Tensor,
        logits: tf.Tensor,
        output: tf.Tensor,
        soft: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        if not is_from_keras(function):
            return own_arguments(true, output, soft, self.classes)
        name, settings = keras_name(function).lower(), settings_of(function)
        from_logits = settings.get("from_logits", False)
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
