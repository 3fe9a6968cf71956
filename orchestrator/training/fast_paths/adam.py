"""Adam in one kernel."""

from typing import Any

import keras
import tensorflow as tf

from orchestrator.compat.keras import adam_moments


def fuse_adam(optimizer: keras.Optimizer) -> None:
    """Give Adam and AdamW TensorFlow's single kernel for the same formula. Keras's dozen operations for each
    variable each pass over its memory, and on a CPU they can cost more than the gradients."""
    if type(optimizer).update_step is not keras.optimizers.Adam.update_step or optimizer.amsgrad:
        return
    keras_update = optimizer.update_step

    def update_step(gradient: Any, variable: Any, learning_rate: Any) -> None:
        moments = adam_moments(optimizer, variable)
        if not moments or isinstance(gradient, tf.IndexedSlices) or tf.as_dtype(variable.dtype) != tf.float32:
            keras_update(gradient, variable, learning_rate)
            return
        step = tf.cast(optimizer.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=(variable.value if isinstance(variable, keras.Variable) else variable).handle,
            m=moments[0].handle,
            v=moments[1].handle,
            beta1_power=tf.pow(float(optimizer.beta_1), step),
            beta2_power=tf.pow(float(optimizer.beta_2), step),
            lr=tf.cast(learning_rate, tf.float32),
            beta1=float(optimizer.beta_1),
            beta2=float(optimizer.beta_2),
            epsilon=float(optimizer.epsilon),
            grad=tf.cast(gradient, tf.float32),
        )

    optimizer.update_step = update_step
