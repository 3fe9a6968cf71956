"""A run's `graph/` folder: prediction and scoring as graphs that need none of the user's source."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.compat.keras import layers_of
from orchestrator.data.fields import Batch, input_fields
from orchestrator.engine.evaluation import Scorer, trace_scorer
from orchestrator.engine.serialized_graph import NotStorable
from orchestrator.engine.state import TrainingState
from orchestrator.errors import UserError
from orchestrator.files import read_versioned, whole_folder, write_atomically, write_versioned
from orchestrator.inference.finite import require_finite_weights
from orchestrator.inference.runtime import Options, typed_inputs
from orchestrator.inference.stored_function import (
    Place,
    StoredFunction,
    feed_variable,
    handles_of,
    store_function,
)
from orchestrator.store.checkpoints.file import Checkpoint
from orchestrator.tasks.base import Task
from orchestrator.tasks.model_graph import traced
from orchestrator.tasks.sums import Tensors
from orchestrator.terminal import warn

FORMAT = 1
MANIFEST = "graph.json"
_USES = {"predict": "predict", "measure": "be evaluated", "finish": "be evaluated"}
_TASK_METHODS = {"predict": "predict", "measure": "measure", "finish": "scores"}


def export_graph(
    task: Task,
    scorer: Scorer | None,
    signature: dict[str, tf.TensorSpec],
    state: TrainingState,
    folder: Path,
) -> None:
    """Write the folder whole. A function that cannot be stored is named there and in a warning."""
    places = {
        id(handle): (owner, position)
        for owner, variables in reversed(state.variables.items())
        for position, variable in enumerate(variables)
        for handle in handles_of(variable)
    }
    graphs = {}
    functions = {}
    problems = {}
    with _without_cudnn(task) as changed:
        if changed and scorer:
            scorer = trace_scorer(task, signature)
        tracers = {"predict": lambda: _trace_predict(task, signature)}
        if scorer:
            tracers |= {"measure": lambda: scorer.measure, "finish": lambda: scorer.finish}
        for name, trace in tracers.items():
            try:
                graphs[name], functions[name] = store_function(trace(), places)
            except Exception as error:  # whatever the user's code raises, its training goes on
                method = f"{type(task).__name__}.{_TASK_METHODS[name]}"
                problems[name] = f"{method} cannot be stored: {_cause(error)}"
                warn(f"training goes on, but the run will not {_USES[name]} later. {problems[name]}")
    with whole_folder(folder) as unfinished:
        for name, graph in graphs.items():
            write_atomically(unfinished / f"{name}.pb", graph.SerializeToString())
        manifest = {"functions": functions, "problems": problems, "options": dict(task.predict_options)}
        write_versioned(unfinished / MANIFEST, FORMAT, manifest)


def describe_predict(folder: Path) -> tuple[dict[str, np.ndarray], dict[str, int | float]] | None:
    """Return a row of zeros like the outputs of `predict`, and its options, if the run can predict."""
    manifest = read_versioned(folder / MANIFEST, FORMAT)
    if "predict" not in manifest["functions"]:
        return None
    wiring = manifest["functions"]["predict"]
    zeros = {}
    for name, tensor in wiring["outputs"].items():
        dtype, shape = wiring["types"][tensor]
        zeros[name] = np.zeros([1, *(size or 1 for size in shape[1:])], tf.as_dtype(dtype).as_numpy_dtype)
    return zeros, manifest["options"]


class Graph:
    """The stored functions over one checkpoint's variables. Each is built when it is first used."""

    def __init__(self, folder: Path, checkpoint: Checkpoint) -> None:
        manifest = read_versioned(folder / MANIFEST, FORMAT)
        self.options: dict[str, int | float] = manifest["options"]
        self._wirings = manifest["functions"]
        self._problems = manifest["problems"]
        self._graphs = {name: (folder / f"{name}.pb").read_bytes() for name in self._wirings}
        self._arrays = checkpoint.arrays
        self._variables: dict[Place, tf.Variable] = {}
        self._is_known_finite = False

    @functools.cached_property
    def predict(self) -> StoredFunction:
        """Return the function that takes a batch with no target, and a value for each of `options`."""
        return self.function("predict")

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.predict.output_names

    @functools.cached_property
    def input_specs(self) -> dict[str, tf.TensorSpec]:
        """Describe the arrays that `predict` takes, each under its name."""
        specs = self.predict.specs()[0]
        return {name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in specs.items()}

    def run(self, batch: Batch, options: Options) -> Batch:
        self.require_finite()
        outputs = self.predict(typed_inputs(batch, self.input_types), options)
        return {name: values.numpy() for name, values in outputs.items()}

    def function(self, name: str, *rewrites: Callable) -> StoredFunction:
        """Build a stored function over the variables, after `rewrites` have changed a copy of its graph."""
        return StoredFunction(self._parsed(name, *rewrites), self._wirings[name], self._variable)

    def predict_given_weights(self, least_size: int, *rewrites: Callable) -> tuple[StoredFunction, Batch]:
        """Return a rewritten `predict` whose third argument is the large matrices, and those by name."""
        graph = self._parsed("predict", *rewrites)
        wiring = self._wirings["predict"]
        kept = dict(wiring["variables"])
        arrays = {name: self._arrays[owner][position] for name, (owner, position) in kept.items()}
        large = [name for name, array in arrays.items() if array.ndim == 2 and array.size >= least_size]
        fed = {}
        weights = {}
        for number, name in enumerate(large):
            if feed_variable(graph, name, arrays[name]):
                key = f"weight_{number}"
                fed[key] = name
                weights[key] = arrays[name]
                del kept[name]
        wiring = wiring | {"arguments": [*wiring["arguments"], fed], "variables": kept}
        return StoredFunction(graph, wiring, self._variable), weights

    @functools.cached_property
    def input_types(self) -> dict[str, Any]:
        return {name: spec.dtype.as_numpy_dtype for name, spec in self.input_specs.items()}

    def require_finite(self) -> None:
        """Refuse weights that are not finite. Tags, masks and replies are choices, and would not show it."""
        if not self._is_known_finite:
            for owner, arrays in self._arrays.items():
                if owner.startswith("model/"):
                    require_finite_weights(arrays)
            self._is_known_finite = True

    @functools.cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.function("measure"), self.function("finish"))

    def _parsed(self, name: str, *rewrites: Callable) -> tf.compat.v1.GraphDef:
        if name not in self._wirings:
            reason = self._problems.get(name, "Its task has no measure method.")
            raise UserError(f"This run cannot {_USES[name]}. {reason}")
        graph = tf.compat.v1.GraphDef.FromString(self._graphs[name])
        for rewrite in rewrites:
            rewrite(graph)
        return graph

    def _variable(self, place: Place) -> tf.Variable:
        if place not in self._variables:
            owner, position = place
            self._variables[place] = tf.Variable(self._arrays[owner][position], trainable=False)
        return self._variables[place]


def _trace_predict(task: Task, signature: dict[str, tf.TensorSpec]) -> Any:
    def predict(batch: Tensors, options: Tensors) -> Tensors:
        return dict(named_tensors(task.predict(batch, **options)))

    inputs = {name: spec for name, spec in signature.items() if name in input_fields(task.fields)}
    options = {
        name: tf.TensorSpec([], tf.int32 if isinstance(default, int) else tf.float32)
        for name, default in task.predict_options.items()
    }
    return traced(predict, inputs, options)


def named_tensors(outputs: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, tf.Tensor]]:
    """Yield a model's several outputs under flat names."""
    if isinstance(outputs, list | tuple):
        outputs = dict(enumerate(outputs))
    if isinstance(outputs, Mapping):
        for key, value in outputs.items():
            yield from named_tensors(value, (*path, str(key)))
        return
    tensor = tf.convert_to_tensor(outputs)
    if tensor.dtype in (tf.float16, tf.bfloat16):
        tensor = tf.cast(tensor, tf.float32)
    yield "_".join(path) or "output", tensor


@contextlib.contextmanager
def _without_cudnn(task: Task) -> Iterator[bool]:
    """Turn cuDNN off, and yield whether it was on. No CPU can run the GRUs and LSTMs that it traces."""
    with contextlib.ExitStack() as stack:
        layers = []
        if tf.config.list_logical_devices("GPU"):
            layers = [each for each in layers_of(*task.models.values()) if getattr(each, "use_cudnn", False)]
        for layer in layers:
            stack.callback(setattr, layer, "use_cudnn", layer.use_cudnn)
            layer.use_cudnn = False
        yield bool(layers)


def _cause(error: Exception) -> str:
    if isinstance(error, NotStorable):
        return f"{error}."
    return f"{type(error).__name__}: {error}"
