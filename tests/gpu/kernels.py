"""Finds where a step's variables are, and the operations that a GPU would leave to the host."""

import contextlib
import functools
from dataclasses import dataclass, field

import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from orchestrator.analysis.graph import all_nodes
from orchestrator.engine.steps.task_step import TaskStep


@dataclass
class Placement:
    variable_devices: set[str] = field(default_factory=set)
    host_operations: set[str] = field(default_factory=set)


@contextlib.contextmanager
def watching_steps():
    """Yield a `Placement` that takes in each step that a run without a script traces."""
    placement = Placement()
    trace = TaskStep.trace

    def trace_and_examine(*arguments):
        step = trace(*arguments)
        placement.variable_devices |= {each.device.rpartition("device:")[2] for each in step.variables}
        placement.host_operations |= on_the_host(step)
        return step

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TaskStep, "trace", trace_and_examine)
        yield placement


def on_the_host(function):
    """Return the operations without a kernel for their types, and the scatters, which determinism moves."""
    graph = function.graph.as_graph_def()
    called = {each.signature.name for each in graph.library.function} | {"Placeholder"}
    nodes = [node for node in all_nodes(graph) if node.op not in called]
    return {_with_types(node) for node in nodes if "Scatter" in node.op or not _has_gpu_kernel(node)}


def _with_types(node):
    types = {tf.as_dtype(attribute.type).name for attribute in node.attr.values() if attribute.type}
    return " ".join([node.op, *sorted(types)])


@functools.cache
def _gpu_kernels(operation):
    registered = kernels.get_registered_kernels_for_op(operation).kernel
    return [kernel for kernel in registered if kernel.device_type in ("GPU", "DEFAULT") and not kernel.label]


def _has_gpu_kernel(node):
    def allows(constraint):
        attribute = node.attr[constraint.name]
        allowed = constraint.allowed_values.list
        if allowed.s:
            return attribute.s in allowed.s
        return set(attribute.list.type or [attribute.type]) <= set(allowed.type)

    return any(all(map(allows, kernel.constraint)) for kernel in _gpu_kernels(node.op))
