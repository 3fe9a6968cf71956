"""A run's task with its Keras models, built anew and given a checkpoint's weights."""

import contextlib
import json
import random
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.config.schema import from_dict
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.fields import Batch
from orchestrator.engine.build import build_task, fresh_keras
from orchestrator.engine.evaluation import as_tensors
from orchestrator.engine.state import TrainingState
from orchestrator.errors import UserError
from orchestrator.files import read_versioned, write_versioned
from orchestrator.inference.graph import named_tensors
from orchestrator.inference.model_files import KERAS_CONFIG
from orchestrator.inference.reference import Mismatch, ReferenceModel
from orchestrator.inference.runtime import cause_of, typed_inputs
from orchestrator.redaction import redact, with_environment
from orchestrator.tasks.base import Task
from orchestrator.tasks.sums import Tensors

FORMAT = 1  # of a script's `keras.json`
_SCRIPTS_OWN = "Use the model that the script itself saves."


class ModelOutputs(Task):
    """A script's task, which predicts as `model.predict` does. `inputs` is nested as the model's are."""

    def __init__(self, model: keras.Model, inputs: Any, preprocessor: Preprocessor) -> None:
        self.models = {"model": model}
        self.optimizers = {}
        self.fields = preprocessor.fields
        self._structure = tf.nest.map_structure(lambda _: 0, inputs)

    def predict(self, batch: Tensors) -> Tensors:
        inputs = tf.nest.pack_sequence_as(self._structure, [batch[name] for name in self.fields])
        outputs = self.model.predict_step((inputs,))
        if isinstance(outputs, Mapping):
            return dict(outputs)
        return {"output": outputs}

    def write_config(self, path: Path) -> None:
        """Write Keras's description of the model. One that has none still predicts from its graph."""
        try:
            with warnings.catch_warnings(action="ignore"):
                model = keras.saving.serialize_keras_object(self.model)
            model.pop("compile_config", None)
            content = json.loads(json.dumps({"model": model, "inputs": self._structure}))
        except Exception:  # the user's `get_config` may raise anything
            return
        write_versioned(path, FORMAT, redact(content))


def live_task(reference: ReferenceModel) -> Task:
    """Build the task, and check that it answers as the run does. The user's code comes from the code root.

    Raises:
        UserError: It cannot be built, or it answers differently.
    """
    files = reference.files
    task = _scripts_task(reference) if reference.is_script else _configured_task(reference)
    if not all(model.built for model in task.models.values()):
        predict_eagerly(task, reference, next(reference.sample()))
    state = TrainingState(task.models, {}, holder=task)
    if mismatches := state.mismatches(files.checkpoint, ["model"]):
        raise _differs(reference, mismatches[0])
    state.restore(files.checkpoint, ["model"])
    # Those that the task holds come first. The rest are known only to a traced training step.
    for variable, array in zip(state.variables["other"], files.checkpoint.arrays["other"], strict=False):
        if tuple(variable.shape) == array.shape:
            variable.assign(array)
    state.renew_constants()
    try:
        with state.random_state_kept():
            reference.compare(lambda batch: predict_eagerly(task, reference, batch), reference.sample())
    except Mismatch as mismatch:
        raise _differs(reference, str(mismatch)) from None
    return task


def predict_eagerly(task: Task, reference: ReferenceModel, batch: Batch) -> Batch:
    """Return what the run's graph would give, from the live task."""
    graph = reference.graph
    inputs = as_tensors(typed_inputs(batch, graph.input_types))
    outputs = task.predict(inputs, **{name: tf.constant(value) for name, value in graph.options.items()})
    return {name: values.numpy() for name, values in named_tensors(outputs)}


def _configured_task(reference: ReferenceModel) -> Task:
    files = reference.files
    task_settings = files.config["task"] | files.task_changes
    config = from_dict(with_environment(files.config | {"task": task_settings}))
    splits = reference.data.splits
    example = as_tensors(splits["train"].take(np.arange(min(2, len(splits["train"])))))
    strategy = tf.distribute.get_strategy()
    try:
        with _callers_random_state_kept(), fresh_keras(config):
            return build_task(config, reference.preprocessor, splits, example, strategy, loads_preset=False)
    except UserError as error:
        raise _differs(reference, cause_of(error)) from None


def _scripts_task(reference: ReferenceModel) -> Task:
    files = reference.files
    if KERAS_CONFIG not in files.parts:
        raise UserError(f"{files.name} has not stored its model's `get_config()`.\n{_SCRIPTS_OWN}")
    stored = read_versioned(files.parts[KERAS_CONFIG], FORMAT)
    try:
        model = keras.saving.deserialize_keras_object(stored["model"])
    except Exception as error:  # Keras wraps the cause in one error for each enclosing layer
        cause: BaseException = error
        while cause.__context__:
            cause = cause.__context__
        raise UserError(
            f"Keras cannot build the model of {files.name} without its script: {cause_of(cause)}.\n"
            f"{_SCRIPTS_OWN} In Python, keras.saving.custom_object_scope can supply its classes."
        ) from None
    return ModelOutputs(model, stored["inputs"], reference.preprocessor)


def _differs(reference: ReferenceModel, cause: str) -> UserError:
    why = reference.data.why_made_up
    fix = "Use the run's stored graph, as `predict` and the other formats of `export` do."
    if why and not reference.is_script:
        fix = f"It may need the run's data, which cannot be read: {why}."
    return UserError(f"The Keras model of {reference.files.name} cannot be built as it was: {cause}.\n{fix}")


@contextlib.contextmanager
def _callers_random_state_kept() -> Iterator[None]:
    """Undo the seeding of Python and NumPy that building a task does, as the caller's program goes on."""
    python = random.getstate()
    numpy = np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
