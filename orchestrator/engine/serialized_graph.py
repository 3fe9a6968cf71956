"""Take a traced function apart into its GraphDef and what it captured, for a file or for another process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.analysis.graph import PYTHON_OPS, all_nodes


class NotStorable(Exception):
    """The function cannot run outside the process that traced it."""


@dataclass(frozen=True)
class LookupTable:
    keys: np.ndarray
    values: np.ndarray

    def build(self) -> tf.lookup.StaticHashTable:
        contents = tf.lookup.KeyValueTensorInitializer(self.keys, self.values)
        return tf.lookup.StaticHashTable(contents, self.values[0])  # each look-up brings its own default


# A variable goes by the id of its handle, and a constant is its NumPy value.
Capture = int | LookupTable | np.ndarray | np.generic | bytes


def serialize(
    function: Any, is_variable: Callable[[tf.Tensor], Any]
) -> tuple[tf.compat.v1.GraphDef, dict[str, Capture]]:
    """Return a concrete function's graph, and its captures in order, by the names of their placeholders.

    Raises:
        NotStorable: It calls Python, or uses a resource of an unknown kind.
    """
    graph = function.graph.as_graph_def()
    if any(node.op in PYTHON_OPS for node in all_nodes(graph)):
        raise NotStorable("it calls Python through tf.py_function or tf.numpy_function")
    given = len(function.inputs) - len(function.captured_inputs)
    captures: dict[str, Capture] = {}
    for tensor, placeholder in zip(function.captured_inputs, function.inputs[given:], strict=True):
        name = placeholder.op.name
        if tensor.dtype != tf.resource:
            captures[name] = tensor.numpy()
        elif is_variable(tensor):
            captures[name] = id(tensor)
        else:
            captures[name] = _exported_table(tensor, name, graph)
    return graph, captures


def _exported_table(handle: tf.Tensor, name: str, graph: tf.compat.v1.GraphDef) -> LookupTable:
    """Export a table. Its handle does not tell its types, so those of each look-up in the graph are tried."""
    for node in all_nodes(graph):
        if node.op != "LookupTableFindV2":
            continue
        key_type = node.attr["Tin"].type
        value_type = node.attr["Tout"].type
        try:
            # A look-up refuses the wrong types, where an export would abort the process.
            tf.raw_ops.LookupTableFindV2(
                table_handle=handle, keys=tf.zeros([0], key_type), default_value=tf.zeros([], value_type)
            )
        except tf.errors.OpError:
            continue
        keys, values = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=key_type, Tvalues=value_type)
        return LookupTable(keys.numpy(), values.numpy())
    raise NotStorable(f"it uses {name}, which is neither a variable nor a look-up table")
