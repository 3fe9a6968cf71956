"""Make a script's `tf.data` pipelines give the same batches at each start, and look inside them."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.analysis.graph import all_nodes, stateful_random_ops
from orchestrator.compat.patches import Patches
from orchestrator.compat.tensorflow import dataset_functions, dataset_stages, python_callback
from orchestrator.compat.tf_data import intercept_datasets
from orchestrator.runtime.devices.budget import usable_cores
from orchestrator.terminal import note
from orchestrator.workloads.script.random_counters import COUNTER_NAME, RandomCounters
from orchestrator.workloads.script.random_streams import draw_bits
from orchestrator.workloads.script.seeds import Seeds

_RANDOM_NAMES = re.compile(r"(?i)rand|rng|aug|transform")
# In values. A larger variable holds a model's weights, which reading leaves alone.
_LARGEST_STATE = 1000
_JUMP = 1 << 24
# The random state of pipelines that were left in the middle, as it was before they were read.
_unsettled: dict[int, tuple[tf.Variable, np.ndarray]] = {}
_counters_in_use: list[RandomCounters] = []  # a traced function does not keep its variables alive
_plain_iter = tf.data.Dataset.__iter__


@dataclass(frozen=True)
class Pipeline:
    """What a dataset's stages say of its state."""

    variables: list[tf.Variable]
    makers: list[Any]  # every variable that its functions use, and the Python functions that they call
    calls_python: bool
    reads_ahead: bool
    # Whether reading one element moves its shuffles on as far as reading all of them does.
    shuffles_once_a_pass: bool

    @classmethod
    def of(cls, dataset: tf.data.Dataset) -> "Pipeline":
        stages = dataset_stages(dataset)
        functions = [function for stage in stages for function in dataset_functions(stage)]
        nodes = _nodes_of(*functions)
        callbacks = _python_callbacks(nodes)
        kinds = [type(stage).__name__ for stage in stages]
        kinds += [node.op for node in nodes if "Dataset" in node.op]
        variables = {id(variable): variable for function in functions for variable in function.variables}

        def has_stage(pattern: str) -> bool:
            return bool(re.search(pattern, " ".join(kinds)))

        restarts = has_stage("Repeat|Concatenate|FlatMap|Interleave") and has_stage("Shuffle|Random")
        return cls(
            variables=[each for each in variables.values() if each.shape.num_elements() <= _LARGEST_STATE],
            makers=[*variables.values(), *callbacks],
            calls_python=bool(callbacks),
            reads_ahead=has_stage("Prefetch|Parallel"),
            shuffles_once_a_pass=not restarts,
        )

    def random_state(self) -> list[tuple[tf.Variable, np.ndarray]]:
        is_random = re.compile(f"seed_generator_state|{COUNTER_NAME}").search
        return [(each, each.numpy()) for each in self.variables if self.reads_ahead and is_random(each.name)]

    def settle(self) -> None:
        """Jump past wherever an abandoned iterator had read ahead to, since that depends on timing."""
        for variable, _ in self.random_state():
            if id(variable) in _unsettled:
                variable.assign(_unsettled.pop(id(variable))[1] + _JUMP)


def abandon(random_state: list[tuple[tf.Variable, np.ndarray]]) -> None:
    """Note a pipeline's state from before a pass that may not be read to its end."""
    _unsettled.update({id(variable): (variable, values) for variable, values in random_state})


def iterate(dataset: tf.data.Dataset) -> Any:
    """Iterate on threads of the dataset's own. A step keeps the one thread of the shared pool busy."""
    if not dataset.options().threading.private_threadpool_size:
        options = tf.data.Options()
        threads = tf.config.threading.get_intra_op_parallelism_threads() or usable_cores()
        options.threading.private_threadpool_size = max(2, threads)
        dataset = dataset.with_options(options)
    return _plain_iter(dataset)


def make_repeatable(patches: Patches, seeds: Seeds) -> None:
    """Change `Dataset.map` and the iteration of datasets."""
    intercept_datasets(patches, functools.partial(_repeatable_map, seeds), _repeatable_iter)


def _repeatable_map(
    seeds: Seeds,
    plain_map: Callable,
    dataset: Any,
    map_func: Any,
    num_parallel_calls: Any = None,
    deterministic: Any = None,
    *more: Any,
    **named: Any,
) -> Any:
    counters = RandomCounters(seeds, draw_bits, on_host=True)

    def mapped(calls: Any) -> Any:
        in_order = None
        if calls is not None and deterministic is not None:
            in_order = True
        # A seeded operation starts again with each pass, as under Python. An unseeded one must not.
        with counters.tracing("map", only_unseeded=True):
            return plain_map(dataset, map_func, calls, in_order, *more, **named)

    result = mapped(num_parallel_calls)
    if counters.state():
        _counters_in_use.append(counters)
    if num_parallel_calls is None or not any(map(_draws_random_numbers, dataset_functions(result))):
        return result
    _say_once("A random map of tf.data runs on one thread, so that it can be repeated after a resume.")
    return mapped(None)


def _repeatable_iter(plain_iter: Callable, dataset: Any) -> Any:
    if not tf.executing_eagerly():
        return plain_iter(dataset)
    pipeline = Pipeline.of(dataset)
    pipeline.settle()
    abandon(pipeline.random_state())
    return iterate(dataset)


def _draws_random_numbers(function: Any) -> bool:
    nodes = _nodes_of(function)
    if any(node.op.startswith(("Assign", "RngReadAndSkip")) for node in nodes):
        return True
    # What a Python function does cannot be seen, so the names in it must tell.
    for callback in map(inspect.unwrap, _python_callbacks(nodes)):
        if inspect.isfunction(callback) and any(map(_RANDOM_NAMES.search, callback.__code__.co_names)):
            return True
    return bool(stateful_random_ops(function))


def _nodes_of(*functions: Any) -> list[Any]:
    return [node for function in functions for node in all_nodes(function.graph.as_graph_def())]


def _python_callbacks(nodes: list[Any]) -> list[Any]:
    return [python_callback(node) for node in nodes if "PyFunc" in node.op]


_say_once = functools.cache(note)
