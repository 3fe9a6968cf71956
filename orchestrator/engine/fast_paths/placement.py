"""Place a step's operations so that a GPU never has to send a value back to the host.

Shapes and int32 inputs, such as tokens, are in the host's memory. TensorFlow still puts a product, a lookup
or a cast of them on the GPU. Where the result is a shape again, as in a `Dense` over text of any length, the
host must wait for the GPU to get it back. Integers are the same wherever they are computed.
"""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from orchestrator.compat.patches import Patches
from orchestrator.compat.tensorflow_gradients import intercept_gradients
from orchestrator.compat.tensorflow_philox import derive_keys_on_device
from orchestrator.engine.fast_paths.reductions import mean_gradient, sum_gradient

_HOST = "/device:CPU:0"
_INTEGERS = (tf.int32, tf.int64, tf.bool)
_SHAPE_OPERATIONS = ("Shape", "ShapeN", "Size", "Rank")


@contextlib.contextmanager
def without_round_trips() -> Iterator[None]:
    """Apply to the operations that are created inside. Enter it within the function that is being traced."""
    with tf.compat.v1.get_default_graph().device(_IntegerPlacer()), Patches() as patches:
        derive_keys_on_device(patches)
        intercept_gradients(patches, {"Sum": sum_gradient, "Mean": mean_gradient})
        yield


class _IntegerPlacer:
    """A device function that keeps arithmetic on the host's integers on the host.

    A cast to int64 is the way to the GPU, as `orchestrator.tasks.integers` uses it.
    """

    def __init__(self) -> None:
        self._constants: set[tf.Operation] = set()
        self._on_host: set[tf.Operation] = set()

    def __call__(self, operation: tf.Operation) -> str:
        if operation.device or not _is_integer_arithmetic(operation):
            return operation.device
        varying = [tensor for tensor in operation.inputs if tensor.op not in self._constants]
        if not varying:
            self._constants.add(operation)
        elif all(map(self._is_on_host, varying)) and not _is_cast_to_int64(operation):
            self._on_host.add(operation)
            return _HOST
        return operation.device

    def _is_on_host(self, tensor: tf.Tensor) -> bool:
        if tensor.op.type == "Placeholder":
            return bool(tensor.dtype == tf.int32)
        return tensor.op.type in _SHAPE_OPERATIONS or tensor.op in self._on_host


def _is_integer_arithmetic(operation: tf.Operation) -> bool:
    if operation.type == "Placeholder" or operation.op_def.is_stateful or not operation.outputs:
        return False
    return all(tensor.dtype in _INTEGERS for tensor in operation.outputs)


def _is_cast_to_int64(operation: tf.Operation) -> bool:
    return bool(operation.type == "Cast" and operation.outputs[0].dtype == tf.int64)
