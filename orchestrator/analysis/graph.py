"""Look inside a traced training step."""

import inspect
from collections.abc import Iterator
from typing import Any

from orchestrator.runtime.stacks import Line, is_users_file

PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


def stateful_random_ops(concrete_function: Any) -> list[str]:
    """Return the types of the random operations whose state no checkpoint holds, such as `RandomUniform`."""
    # Stateful ones have their seeds as attributes. Stateless ones take a seed or a state as an input.
    return sorted({node.op for node in nodes_of(concrete_function) if "seed2" in node.attr and _draws(node)})


def has_unordered_sums(concrete_function: Any) -> bool:
    """Return whether one operation adds more than two tensors, as in a graph that was saved elsewhere."""
    return any(node.op == "AddN" and node.attr["N"].i > 2 for node in nodes_of(concrete_function))


def py_function_lines(concrete_function: Any) -> list[Line | None]:
    """Return the user's line for each operation that calls back into Python, or None where it is unknown."""
    return [_callback_line(node) for node in nodes_of(concrete_function) if node.op in PYTHON_OPS]


def all_nodes(graph_def: Any) -> Iterator[Any]:
    """Yield every operation, in loop bodies, branches and called functions too."""
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def nodes_of(concrete_function: Any) -> Iterator[Any]:
    return all_nodes(concrete_function.graph.as_graph_def())


def _draws(node: Any) -> bool:
    # cuDNN's recurrent layers always carry seeds, and use them only for dropout.
    return not node.op.startswith("CudnnRNN") or node.attr["dropout"].f > 0


def _callback_line(node: Any) -> Line | None:
    from orchestrator.compat.tensorflow import python_callback

    code = getattr(inspect.unwrap(python_callback(node)), "__code__", None)
    if code is None or not is_users_file(code.co_filename):
        return None
    return Line(code.co_filename, code.co_firstlineno)
