"""Adam in one kernel."""

import functools
from typing import Any

import keras
import tensorflow as tf

from orchestrator.compat.keras import adam_moments, replace_optimizer_methods
from orchestrator.engine.fast_paths import embedding_rows
from orchestrator.runtime.devices.runtime import state


def fuse_adam(optimizer: keras.Optimizer, asks_for_xla: bool = False) -> None:
    """Give Adam and AdamW TensorFlow's single kernel for the same formula.

    Keras's dozen operations each pass over a variable's memory, which on a CPU can cost more than gradients.
    Where XLA is asked for, a large embedding is updated whole, since XLA cannot compile the other way.
    """
    if type(optimizer).update_step is not keras.optimizers.Adam.update_step or optimizer.amsgrad:
        return
    keras_update = optimizer.update_step
    may_skip_rows = state.arithmetic.skips_rows and not asks_for_xla

    def update_all(variable: Any, moments: Any, learning_rate: Any, gradient: Any) -> None:
        if isinstance(gradient, tf.IndexedSlices):
            keras_update(gradient, variable, learning_rate)
            return
        step = tf.cast(optimizer.iterations + 1, tf.float32)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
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

    def update_step(gradient: Any, variable: Any, learning_rate: Any) -> None:
        moments = adam_moments(optimizer, variable)
        if not moments or tf.as_dtype(variable.dtype) != tf.float32:
            keras_update(gradient, variable, learning_rate)
            return
        if isinstance(variable, keras.Variable):
            variable = variable.value
        update = functools.partial(update_all, variable, moments, learning_rate)
        by_row = None
        if may_skip_rows and embedding_rows.suits(optimizer, variable):
            by_row = embedding_rows.RowGradients.of(gradient)
        if by_row:
            embedding_rows.update_used_rows(optimizer, by_row, (variable, *moments), learning_rate, update)
        else:
            update(gradient)

    replace_optimizer_methods(optimizer, update_step=update_step)
