"""Traced functions and rows in a form that another process can use."""

import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf
from ray import cloudpickle

from orchestrator.analysis.graph import py_function_lines
from orchestrator.compat.tensorflow import register_function
from orchestrator.compat.tensorflow_cluster import call_registered, variable_dtype
from orchestrator.data.cache.arrays import MappedFile, map_array
from orchestrator.engine.serialized_graph import Capture, LookupTable, NotStorable, serialize
from orchestrator.errors import UserError


@dataclass(frozen=True)
class PortableFunction:
    """A concrete function without its variables' values. It computes the same bits wherever it runs."""

    name: str
    library: bytes
    outputs: int
    captures: Mapping[str, Capture]

    @classmethod
    def of(cls, function: Any) -> Self:
        """Serialize a function, and raise `UserError` if it needs the process that traced it."""
        try:
            graph, captures = serialize(function, variable_dtype)
        except NotStorable:
            raise UserError(_why_not_portable(function)) from None
        graph.library.function.append(function.function_def)
        signature = function.function_def.signature
        return cls(signature.name, graph.library.SerializeToString(), len(signature.output_arg), captures)

    def loaded(self, variables: Mapping[int, tf.Variable]) -> Callable[[Sequence[Any]], list[np.ndarray]]:
        """Return a function of the flattened arguments, which gives the flattened results."""
        for definition in tf.compat.v1.GraphDef().library.FromString(self.library).function:
            register_function(definition)
        held = [_revived(captured, variables) for captured in self.captures.values()]

        def call(arguments: Sequence[Any]) -> list[np.ndarray]:
            handles = (getattr(each, "handle", getattr(each, "resource_handle", each)) for each in held)
            inputs = [*map(tf.convert_to_tensor, arguments), *handles]
            return [result.numpy() for result in call_registered(self.name, inputs, self.outputs)]

        return call


def variable_values(function: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Yield values by their handles' ids. `function.variables` lacks those that only a fused update uses."""
    for handle in function.captured_inputs:
        if dtype := variable_dtype(handle):
            yield id(handle), np.asarray(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype).numpy())


def _why_not_portable(function: Any) -> str:
    lines = py_function_lines(function)
    if not lines:
        return (
            "The step uses a resource that is neither a variable nor a look-up table, so it cannot be "
            "divided among workers.\nUse one worker."
        )
    where = "".join(f" ({line.file}, line {line.number})" for line in lines if line)
    return (
        f"The step calls Python through tf.py_function or tf.numpy_function{where}, "
        "so it cannot be divided among workers.\n"
        "Write it with TensorFlow's operations, move it to data.batch_transform, or use one worker."
    )


def _revived(captured: Capture, variables: Mapping[int, tf.Variable]) -> Any:
    if isinstance(captured, LookupTable):
        return captured.build()
    if isinstance(captured, int):
        return variables[captured]
    return tf.constant(captured)


def pickled(value: object, is_shared: Callable[[Path, int], bool]) -> tuple[bytes, list[np.ndarray]]:
    """Return the pickle, and its arrays apart, which Ray passes on without copies.

    An array of the data cache goes as its path where `is_shared(file, size)` says that all workers see it.
    """

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, each: object) -> Any:
            if isinstance(each, np.ndarray) and (file := _whole_file(each)) and is_shared(file, each.nbytes):
                return map_array, (file, each.dtype.str, each.shape[1:])
            return super().reducer_override(each)

    content = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    try:
        Pickler(content, protocol=5, buffer_callback=buffers.append).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(
            f"The data cannot be sent to the other workers: {error}.\n"
            "Let your source open its files and connections when a row is read, or use one worker."
        ) from None
    return content.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]


def _whole_file(array: np.ndarray) -> Path | None:
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    mapped = getattr(base, "obj", None)
    if isinstance(mapped, MappedFile) and len(mapped) == array.nbytes and array.flags.c_contiguous:
        return mapped.path
    return None
