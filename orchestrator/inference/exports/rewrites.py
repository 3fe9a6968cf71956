"""Operations that a converter lacks, written with those that it has.

A rewritten node keeps its name and that of its output, so the nodes that use it stay as they are.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.analysis.graph import all_nodes


@dataclass(frozen=True)
class _Body:
    """The nodes of a graph, or of one of its functions, where an input also names the node's output."""

    nodes: Any
    is_function: bool

    def output(self, node: Any, name: str) -> str:
        return f"{node.name}:{name}:0" if self.is_function else str(node.name)

    def constant(self, name: str, value: int, dtype: tf.DType) -> str:
        node = self.nodes.add(name=name, op="Const")
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, dtype))
        node.attr["dtype"].type = dtype.as_datatype_enum
        return self.output(node, "output")


def erfc_as_erf(graph: tf.compat.v1.GraphDef) -> None:
    """Write Erfc as -(erf(x) - 1). ONNX lacks it, and TensorFlow's exact GELU uses it."""
    for body in _bodies(graph):
        for node in [node for node in body.nodes if node.op == "Erfc"]:
            one = body.constant(f"{node.name}/one", 1, tf.as_dtype(node.attr["T"].type))
            erf = body.nodes.add(name=f"{node.name}/erf", op="Erf", input=node.input)
            less = body.nodes.add(name=f"{node.name}/less", op="Sub", input=[body.output(erf, "y"), one])
            erf.attr["T"].type = less.attr["T"].type = node.attr["T"].type
            node.op = "Neg"
            node.input[:] = [body.output(less, "z")]


def new_axes_as_expand_dims(graph: tf.compat.v1.GraphDef) -> None:
    """Rewrite `x[..., None]`, which LiteRT cannot convert when more than one size of `x` is unknown."""
    for body in _bodies(graph):
        nodes = {node.name: node for node in body.nodes}
        for node in nodes.values():
            if node.op != "StridedSlice":
                continue
            axes = _only_new_axes(node, nodes)
            source = node.input[0]
            dtype = node.attr["T"].type
            for count, axis in enumerate(axes, 1):
                expand = node
                if count < len(axes):
                    expand = body.nodes.add(name=f"{node.name}/expand_{count}")
                expand.op = "ExpandDims"
                expand.input[:] = [source, body.constant(f"{node.name}/axis_{count}", axis, tf.int32)]
                expand.ClearField("attr")
                expand.attr["T"].type = dtype
                expand.attr["Tdim"].type = tf.int32.as_datatype_enum
                source = body.output(expand, "output")


def loops_over_one_row(graph: tf.compat.v1.GraphDef) -> None:
    """Fix each step of a recurrent layer at one row. LiteRT converts the loop only if it knows that shape."""
    for node in all_nodes(graph):
        if node.op == "Const" and node.name.endswith("/element_shape"):
            shape = tf.make_ndarray(node.attr["value"].tensor)
            if shape.size > 1 and shape[0] == -1:
                node.attr["value"].tensor.CopyFrom(
                    tf.make_tensor_proto([1, *shape[1:].tolist()], shape.dtype)
                )


def _bodies(graph: tf.compat.v1.GraphDef) -> Iterator[_Body]:
    yield _Body(graph.node, False)
    for function in graph.library.function:
        yield _Body(function.node_def, True)


def _only_new_axes(node: Any, nodes: dict[str, Any]) -> list[int]:
    """Return the axes that a slice adds, in the order to add them, or none if it also selects anything."""
    strides = nodes.get(node.input[3].partition(":")[0])
    if strides is None or strides.op != "Const" or node.attr["shrink_axis_mask"].i:
        return []
    steps = tf.make_ndarray(strides.attr["value"].tensor)
    new = node.attr["new_axis_mask"].i
    ellipsis = node.attr["ellipsis_mask"].i
    whole = node.attr["begin_mask"].i & node.attr["end_mask"].i
    if new | ellipsis | whole != (1 << len(steps)) - 1 or np.any(steps != 1):
        return []
    places = [place for place in range(len(steps)) if new >> place & 1]
    split = ellipsis.bit_length() or len(steps)  # places after an ellipsis count from the end
    from_end = [place - len(steps) for place in reversed(places) if place >= split]
    return [place for place in places if place < split] + from_end
