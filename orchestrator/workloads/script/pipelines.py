"""Make a script's `tf.data` pipelines give the same batches at each start, and look inside them."""

import functools
import inspect
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.analysis.graph import all_nodes, stateful_random_ops
from orchestrator.compat.tensorflow import dataset_functions, dataset_stages, python_callback
from orchestrator.runtime.devices.budget import usable_cores
from orchestrator.terminal import note
from orchestrator.workloads.script.random_ops import COUNTER_NAME, RandomCounters
from orchestrator.workloads.script.seeds import Seeds

_RANDOM_NAMES = re.compile(r"(?i)rand|rng|aug|transform")
_LARGEST_STATE = (
    1000  # values in a variable. A larger one holds a model's weights, which reading leaves alone.
)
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
        nodes = [node for function in functions for node in all_nodes(function.graph.as_graph_def())]
        operations = [node.op for node in nodes]
        callbacks = [python_callback(node) for node in nodes if "PyFunc" in node.op]
        names = " ".join(
            [*(type(stage).__name__ for stage in stages), *(op for op in operations if "Dataset" in op)]
        )
        variables = {id(variable): variable for function in functions for variable in function.variables}
        restarts = re.search("Repeat|Concatenate|FlatMap|Interleave", names) and re.search(
            "Shuffle|Random", names
        )
        return cls(
            variables=[each for each in variables.values() if each.shape.num_elements() <= _LARGEST_STATE],
            makers=[*variables.values(), *callbacks],
            calls_python=bool(callbacks),
            reads_ahead=bool(re.search("Prefetch|Parallel", names)),
            shuffles_once_a_pass=not restarts,
        )

    def random_state(self) -> list[tuple[tf.Variable, np.ndarray]]:
        is_random = re.compile(f"seed_generator_state|{COUNTER_NAME}").search
        return [(each, each.numpy()) for each in self.variables if self.reads_ahead and is_random(each.name)]

    def settle(self) -> None:
        """How far an abandoned iterator had read ahead depends on timing, so jump past wherever it got to."""
        for variable, _ in self.random_state():
            if id(variable) in _unsettled:
                variable.assign(_unsettled.pop(id(variable))[1] + _JUMP)


def abandon(random_state: list[tuple[tf.Variable, np.ndarray]]) -> None:
    """Note a pipeline's state from before a pass that may not be read to its end."""
    _unsettled.update({id(variable): (variable, values) for variable, values in random_state})


def iterate(dataset: tf.data.Dataset) -> Any:
    """On threads of its own: TensorFlow's shared pool has one thread, which a training step keeps busy."""
    if not dataset.options().threading.private_threadpool_size:
        options = tf.data.Options()
        options.threading.private_threadpool_size = max(
            2, tf.config.threading.get_intra_op_parallelism_threads() or usable_cores()
        )
        dataset = dataset.with_options(options)
    return _plain_iter(dataset)


def make_repeatable(seeds: Seeds) -> None:
    """Change `Dataset.map` and the iteration of datasets, for the rest of this process."""
    plain_map = tf.data.Dataset.map

    @functools.wraps(plain_map)
    def repeatable_map(
        dataset: Any,
        map_func: Any,
        num_parallel_calls: Any = None,
        deterministic: Any = None,
        *more: Any,
        **named: Any,
    ) -> Any:
        counters = RandomCounters(seeds, seeds.draw, on_host=True)

        def mapped(calls: Any) -> Any:
            in_order = None if calls is None or deterministic is None else True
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

    @functools.wraps(_plain_iter)
    def repeatable_iter(dataset: Any) -> Any:
        if not tf.executing_eagerly():
            return _plain_iter(dataset)
        pipeline = Pipeline.of(dataset)
        pipeline.settle()
        abandon(pipeline.random_state())
        return iterate(dataset)

    tf.data.Dataset.map, tf.data.Dataset.__iter__ = repeatable_map, repeatable_iter


def _draws_random_numbers(function: Any) -> bool:
    nodes = list(all_nodes(function.graph.as_graph_def()))
    changes_state = any(node.op.startswith(("Assign", "RngReadAndSkip")) for node in nodes)
    # What a Python function does cannot be seen, so the names in it must tell.
    callbacks = (inspect.unwrap(python_callback(node)) for node in nodes if "PyFunc" in node.op)
    names = (name for each in callbacks if inspect.isfunction(each) for name in each.__code__.co_names)
    return changes_state or bool(stateful_random_ops(function)) or any(map(_RANDOM_NAMES.search, names))


_say_once = functools.cache(note)
