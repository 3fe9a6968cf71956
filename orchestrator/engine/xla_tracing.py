"""Trace a step as `jit_compile=True` does.

Outside XLA, TensorFlow builds gradients for branches, loops and slices that XLA then refuses. All other steps
have the same graph either way, and are traced only once.
"""

from collections.abc import Callable
from typing import Any

from orchestrator.analysis.graph import all_nodes
from orchestrator.compat.tensorflow_xla import retrace_nested_functions
from orchestrator.tasks.model_graph import traced

NOT_ACROSS_REPLICAS = "it cannot compile a step across replicas"
# Outside XLA, the gradient of a branch has the first, and that of a loop the second.
_CONTROL_FLOW_GRADIENTS = {"OptionalFromValue", "EmptyTensorList"}
_SLICE_AND_GRADIENT = {"Slice", "Pad"}


def needs_xla_trace(step: Any) -> bool:
    """Return whether a step that was traced outside XLA has to be traced again before XLA compiles it."""
    return differentiates_control_flow(step) or _operations(step) >= _SLICE_AND_GRADIENT


def differentiates_control_flow(step: Any) -> bool:
    """Return whether a step that was traced outside XLA has the gradient of a branch or a loop."""
    return bool(_operations(step) & _CONTROL_FLOW_GRADIENTS)


def _operations(step: Any) -> set[str]:
    return {node.op for node in all_nodes(step.graph.as_graph_def())}


def under_xla(function: Callable) -> Callable:
    """Return a function of the same tensors that traces and runs `function` under XLA."""

    def compiled(*tensors: Any) -> Any:
        retrace_nested_functions()
        return function(*tensors)

    def call(*tensors: Any) -> Any:
        return traced(compiled, *tensors, jit_compile=True)(*tensors)

    return call
