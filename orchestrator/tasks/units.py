"""From standardised numbers back to the user's own units."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf


@dataclass(frozen=True)
class Units:
    """The mean and scale that numbers were standardised with: one of each, or one for each column."""

    mean: Any
    scale: Any

    def of(self, standardised: tf.Tensor) -> tf.Tensor:
        """For a model's output: gradients pass through."""
        return standardised * np.asarray(self.scale, np.float32) + np.asarray(self.mean, np.float32)

    def exactly(self, standardised: tf.Tensor) -> tf.Tensor:
        """For stored values. Whole numbers come back whole, as Keras takes a label of 1e-8 for true."""
        offset = tf.cast(standardised, tf.float64) * np.asarray(self.scale, np.float64)
        values = offset + np.asarray(self.mean, np.float64)
        whole = tf.round(values)
        storage_error = tf.abs(offset) * float(np.finfo(np.float32).eps)
        return tf.cast(tf.where(tf.abs(whole - values) <= storage_error, whole, values), tf.float32)
