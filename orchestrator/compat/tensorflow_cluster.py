"""The private names of TensorFlow that several workers need. `tests/engine/workers/` fails if they change."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import tensorflow as tf

from orchestrator.compat import features


def start_collectives(addresses: Sequence[str], rank: int) -> None:
    """Start this worker's server, as `MultiWorkerMirroredStrategy` does, but with no strategy.

    Tensors that were made before cannot be used afterwards.
    """
    features.WORKERS.require()
    from tensorflow.python.eager import context

    config = context.context().config
    config.experimental.collective_group_leader = "/job:worker/replica:0/task:0"
    config.device_filters.append(f"/job:worker/task:{rank}")
    cluster = tf.train.ClusterSpec({"worker": list(addresses)}).as_cluster_def()
    server = tf.train.ServerDef(
        cluster=cluster, default_session_config=config, job_name="worker", task_index=rank, protocol="grpc"
    )
    context.ensure_initialized()
    level = tf.get_logger().level
    tf.get_logger().setLevel("ERROR")  # it warns of those tensors
    try:
        context.context().enable_collective_ops(server)
    finally:
        tf.get_logger().setLevel(level)


def abort_collectives() -> None:
    """Make every collective of this process fail, now and later."""
    if features.WORKERS.obstacle():  # then none was started
        return
    from tensorflow.python.eager import context

    context.context().abort_collective_ops(tf.errors.ABORTED, "Another worker has failed.")


def variable_dtype(handle: tf.Tensor) -> tf.DType | None:
    """Return the type of a handle's variable, or None for another tensor, such as a table's handle."""
    features.DIVIDED_STEPS.require()
    described = getattr(handle, "_handle_data", None)
    if handle.dtype != tf.resource or described is None or len(described.shape_and_type) != 1:
        return None
    return tf.as_dtype(described.shape_and_type[0].dtype)


def written_handles(function: Any) -> list[tf.Tensor]:
    """Return the handles of the variables that a concrete function assigns, in the order of capture."""
    features.DIVIDED_STEPS.require()
    from tensorflow.python.framework import auto_control_deps_utils

    read_only = set(auto_control_deps_utils.get_read_only_resource_input_indices_graph(function.graph))
    places = enumerate(function.captured_inputs, len(function.inputs) - len(function.captured_inputs))
    return [handle for place, handle in places if variable_dtype(handle) and place not in read_only]


def call_registered(name: str, inputs: Iterable[tf.Tensor], outputs: int) -> list[tf.Tensor]:
    """Call a function that `register_function` was given, just as its concrete function would be called."""
    from tensorflow.python.eager import context

    return list(context.context().call_function(name.encode(), list(inputs), outputs) or ())


def raise_graph_error(code: int, message: str, function: Any = None) -> NoReturn:
    """Raise another process's error, with the lines that made the failing operation of `function`."""
    from tensorflow.python.eager.polymorphic_function.atomic_function import InterpolateRuntimeError
    from tensorflow.python.framework.errors_impl import exception_type_from_error_code

    error = exception_type_from_error_code(code)(None, None, message)
    if function:
        with InterpolateRuntimeError(function._inference_function):
            raise error from None
    raise error from None
