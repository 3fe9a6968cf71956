"""Store a traced function as a GraphDef without its weights, and make that GraphDef a function again.

Storing one takes milliseconds where `tf.saved_model.save` takes seconds, and it serves every checkpoint.
"""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from orchestrator.analysis.graph import all_nodes
from orchestrator.compat.keras import backend_variable
from orchestrator.compat.tensorflow import register_function
from orchestrator.engine.serialized_graph import LookupTable, serialize

Place = tuple[str, int]  # a variable's owner and its position there, as in a checkpoint


def store_function(
    function: Any, places: Mapping[int, Place]
) -> tuple[tf.compat.v1.GraphDef, dict[str, Any]]:
    """Return a concrete function's graph, and how to wire it. `places` is keyed by the id of each handle."""
    own = {id(handle): variable for variable in function.variables for handle in handles_of(variable)}
    graph, captures = serialize(function, lambda handle: id(handle) in places or id(handle) in own)
    for node in all_nodes(graph):
        node.ClearField("device")
    arguments = [tensor.name for tensor in function.inputs if tensor.op.name not in captures]
    wiring: dict[str, Any] = {
        "arguments": tf.nest.pack_sequence_as(function.structured_input_signature[0], arguments),
        "outputs": tf.nest.map_structure(lambda tensor: tensor.name, function.structured_outputs),
        "types": {
            tensor.name: [tensor.dtype.name, tensor.shape.as_list() if tensor.shape.rank else []]
            for tensor in function.outputs
        },
        "variables": {},
        "own_variables": {},
        "tables": {},
    }
    nodes = {node.name: node for node in graph.node}

    def constant(name: str, value: Any) -> str:
        node = nodes.get(name) or graph.node.add(name=name)
        tensor = tf.make_tensor_proto(value)
        node.op = "Const"
        node.ClearField("attr")
        node.attr["value"].tensor.CopyFrom(tensor)
        node.attr["dtype"].type = tensor.dtype
        return name

    for name, capture in captures.items():
        handle = f"{name}:0"
        if isinstance(capture, LookupTable):
            keys = constant(f"{name}/keys", capture.keys)
            values = constant(f"{name}/values", capture.values)
            wiring["tables"][handle] = [keys, values]
        elif not isinstance(capture, int):
            constant(name, capture)
        elif capture in places:
            wiring["variables"][handle] = places[capture]
        else:  # one that training never touches, such as a metric's
            wiring["own_variables"][handle] = constant(f"{name}/stored", own[capture].read_value().numpy())
    return graph, wiring


class StoredFunction(tf.Module):
    """A stored graph that takes the arguments that it was traced with. It can be part of a SavedModel."""

    def __init__(
        self,
        graph: tf.compat.v1.GraphDef,
        wiring: Mapping[str, Any],
        variable_at: Callable[[Place], tf.Variable],
    ) -> None:
        super().__init__()
        _register_functions(graph)
        nodes = {node.name: node for node in graph.node}

        def value(name: str) -> Any:
            return tf.make_ndarray(nodes[name].attr["value"].tensor)

        def spec(tensor_name: str) -> tf.TensorSpec:
            attributes = nodes[tensor_name.partition(":")[0]].attr
            return tf.TensorSpec(tf.TensorShape(attributes["shape"].shape), attributes["dtype"].type)

        variables = {name: variable_at(tuple(place)) for name, place in wiring["variables"].items()}
        variables |= {name: tf.Variable(value(stored)) for name, stored in wiring["own_variables"].items()}
        tables = {name: LookupTable(*map(value, stored)).build() for name, stored in wiring["tables"].items()}
        self.resources = [*variables.values(), *tables.values()]

        def call(*arguments: Any) -> Any:
            fed = dict(zip(tf.nest.flatten(wiring["arguments"]), tf.nest.flatten(arguments), strict=True))
            for name, variable in variables.items():
                tf.compat.v1.get_default_graph().watch_variable(variable)
                fed[name] = tf.identity(variable.handle)
            fed |= {name: tf.identity(table.resource_handle) for name, table in tables.items()}
            outputs = tf.graph_util.import_graph_def(graph, fed, tf.nest.flatten(wiring["outputs"]))
            return tf.nest.pack_sequence_as(wiring["outputs"], outputs)

        self.output_names = tuple(wiring["outputs"])
        self.specs = lambda: tf.nest.map_structure(spec, wiring["arguments"])
        self.function = tf.function(call, autograph=False).get_concrete_function(*self.specs())

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def feed_variable(graph: tf.compat.v1.GraphDef, handle: str, value: Any) -> bool:
    """Make a variable's placeholder take an array like `value`, if it is only read. Return whether it was."""
    name = handle.partition(":")[0]
    users = [node for node in graph.node if name in node.input or handle in node.input]
    if not users or any(node.op != "ReadVariableOp" for node in users):
        return False
    dtype = tf.as_dtype(value.dtype).as_datatype_enum
    for node in users:
        node.op = "Identity"
        node.ClearField("attr")
        node.attr["T"].type = dtype
    placeholder = next(node for node in graph.node if node.name == name)
    placeholder.ClearField("attr")
    placeholder.attr["dtype"].type = dtype
    placeholder.attr["shape"].shape.CopyFrom(tf.TensorShape(value.shape).as_proto())
    return True


def handles_of(variable: Any) -> list[tf.Tensor]:
    """Return the handle on each replica of a Keras or a TensorFlow variable."""
    if not isinstance(variable, tf.Variable):
        variable = backend_variable(variable)
    if isinstance(variable, tf.distribute.DistributedValues):
        return [copy.handle for copy in variable.values]
    return [variable.handle]


def _register_functions(graph: tf.compat.v1.GraphDef) -> None:
    """Make the bodies of loops and branches known, under new names: each process numbers its own from 0."""
    suffix = hashlib.sha256(graph.library.SerializeToString(deterministic=True)).hexdigest()[:12]
    names = {}
    for function in graph.library.function:
        name = function.signature.name
        function.signature.name = names[name] = f"{name}_{suffix}"
    graph.library.ClearField("gradient")
    graph.library.ClearField("registered_gradients")
    for node in all_nodes(graph):
        node.op = names.get(node.op, node.op)
        node.attr.pop("_gradient_op_type", None)
        for attribute in node.attr.values():
            references = attribute.list.func
            if attribute.HasField("func"):
                references = [attribute.func]
            for reference in references:
                reference.name = names.get(reference.name, reference.name)
    # Importing a graph into a tf.function leaves this out, and the runtime then crashes.
    for function in graph.library.function:
        register_function(function)
