"""TensorFlow's private names for tracing under XLA."""

import contextlib

import tensorflow as tf


def retrace_nested_functions() -> None:
    """Call within a trace for XLA, so that the `tf.function`s that it calls are traced for XLA too.

    TensorFlow would reuse a trace that it made outside XLA, together with its gradient.
    """
    # There is no such context where the function is not compiled after all.
    with contextlib.suppress(AttributeError):
        context = tf.__internal__.get_enclosing_xla_context()
        context.RequiresUniqueFunctionRetracing = lambda: True
