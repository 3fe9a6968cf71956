"""Store a traced function as a GraphDef without its weights, and make that GraphDef a function again.

Storing one takes milliseconds where `tf.saved_model.save` takes seconds, and it serves every checkpoint.
"""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from orchestrator.analysis.graph import PYTHON_OPS, all_nodes
from orchestrator.compat.keras import backend_variable
from orchestrator.compat.tensorflow import register_function

Place = tuple[str, int]  # a variable's owner and its position there, as in a checkpoint


class NotStorable(Exception):
    """The function cannot run outside the process that traced it."""


def store_function(
    function: Any, places: Mapping[int, Place]
) -> tuple[tf.compat.v1.GraphDef, dict[str, Any]]:
    """A concrete function's graph, and how to wire it. `places` is keyed by the id of each handle."""
    graph = function.graph.as_graph_def()
    for node in all_nodes(graph):
        if node.op in PYTHON_OPS:
            raise NotStorable("it calls Python through tf.py_function or tf.numpy_function")
        node.ClearField("device")
    captured = function.captured_inputs
    given = len(function.inputs) - len(captured)
    arguments = function.structured_input_signature[0]
    wiring: dict[str, Any] = {
        "arguments": tf.nest.pack_sequence_as(arguments, [tensor.name for tensor in function.inputs[:given]]),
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
    own = {id(handle): variable for variable in function.variables for handle in handles_of(variable)}

    def constant(name: str, value: Any) -> str:
        node = nodes[name] if name in nodes else graph.node.add(name=name)
        node.op = "Const"
        node.ClearField("attr")
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value.numpy()))
        node.attr["dtype"].type = value.dtype.as_datatype_enum
        return name

    for outer, inner in zip(captured, function.inputs[given:], strict=True):
        name = inner.op.name
        if outer.dtype != tf.resource:
            constant(name, outer)
        elif id(outer) in places:
            wiring["variables"][inner.name] = places[id(outer)]
        elif id(outer) in own:  # one that training never touches, such as a metric's
            wiring["own_variables"][inner.name] = constant(f"{name}/stored", own[id(outer)].read_value())
        else:
            keys, values = _table_contents(outer, inner)
            wiring["tables"][inner.name] = [
                constant(f"{name}/keys", keys),
                constant(f"{name}/values", values),
            ]
    return graph, wiring


class StoredFunction(tf.Module):
    """Call it with the arguments that it was traced with. It can be part of a SavedModel."""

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
        tables = {}
        for name, stored in wiring["tables"].items():
            keys, values = map(value, stored)
            # Each look-up in the graph brings its own default.
            tables[name] = tf.lookup.StaticHashTable(
                tf.lookup.KeyValueTensorInitializer(keys, values), values[0]
            )
        self.resources = [*variables.values(), *tables.values()]

        def call(*arguments: Any) -> Any:
            fed = dict(zip(tf.nest.flatten(wiring["arguments"]), tf.nest.flatten(arguments), strict=True))
            for variable in variables.values():
                tf.compat.v1.get_default_graph().watch_variable(variable)
            fed |= {name: tf.identity(variable.handle) for name, variable in variables.items()}
            fed |= {name: tf.identity(table.resource_handle) for name, table in tables.items()}
            outputs = tf.graph_util.import_graph_def(graph, fed, tf.nest.flatten(wiring["outputs"]))
            return tf.nest.pack_sequence_as(wiring["outputs"], outputs)

        self.output_names = tuple(wiring["outputs"])
        self.specs = lambda: tf.nest.map_structure(spec, wiring["arguments"])
        self.function = tf.function(call, autograph=False).get_concrete_function(*self.specs())

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def feed_variable(graph: tf.compat.v1.GraphDef, handle: str, value: Any) -> bool:
    """Make a variable's placeholder take an array like `value`. False if the graph does more than read it."""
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
    """One for each replica, of a Keras or a TensorFlow variable."""
    variable = variable if isinstance(variable, tf.Variable) else backend_variable(variable)
    is_distributed = isinstance(variable, tf.distribute.DistributedValues)
    return [copy.handle for copy in (variable.values if is_distributed else [variable])]


def _table_contents(handle: tf.Tensor, placeholder: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    for op in placeholder.consumers():
        if op.type == "LookupTableFindV2":
            return tf.raw_ops.LookupTableExportV2(
                table_handle=handle, Tkeys=op.get_attr("Tin"), Tvalues=op.get_attr("Tout")
            )
    raise NotStorable(f"it uses {placeholder.op.name}, which is neither a variable nor a look-up table")


def _register_functions(graph: tf.compat.v1.GraphDef) -> None:
    """Make the bodies of loops and branches known, under new names: each process numbers its own from 0."""
    suffix = hashlib.sha256(graph.library.SerializeToString(deterministic=True)).hexdigest()[:12]
    names = {
        function.signature.name: f"{function.signature.name}_{suffix}" for function in graph.library.function
    }
    graph.library.ClearField("gradient")
    graph.library.ClearField("registered_gradients")
    for function in graph.library.function:
        function.signature.name = names[function.signature.name]
    for node in all_nodes(graph):
        node.op = names.get(node.op, node.op)
        node.attr.pop("_gradient_op_type", None)
        for attribute in node.attr.values():
            for reference in [attribute.func] if attribute.HasField("func") else attribute.list.func:
                reference.name = names.get(reference.name, reference.name)
    # Importing a graph into a tf.function leaves this out, and the runtime then crashes.
    for function in graph.library.function:
        register_function(function)
