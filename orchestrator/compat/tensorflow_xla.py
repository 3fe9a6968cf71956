"""TensorFlow's private names for tracing under XLA."""

from orchestrator.compat import features


def retrace_nested_functions() -> None:
    """Call within a trace for XLA, so that the `tf.function`s that it calls are traced for XLA too.

    TensorFlow would reuse a trace that it made outside XLA, together with its gradient.
    """
    if not features.NESTED_XLA_TRACES.is_usable():
        return
    from tensorflow.python.ops import control_flow_ops

    # The context ends with this trace. There is none where the function is not compiled after all.
    if context := control_flow_ops.get_enclosing_xla_context():
        context.RequiresUniqueFunctionRetracing = lambda: True
