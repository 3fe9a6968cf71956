"""Store a script's last model as any run's is stored, so that `predict` and `export` work on it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.data.columns.lists import ArrayColumn
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.engine.progress import Progress
from orchestrator.engine.state import TrainingState
from orchestrator.files import whole_file, whole_folder
from orchestrator.inference.graph import export_graph
from orchestrator.inference.live_task import ModelOutputs
from orchestrator.inference.mlflow_model import write_model
from orchestrator.inference.model_files import FIRST_BATCH, GRAPH, KERAS_CONFIG, PREPROCESSOR
from orchestrator.runs.open_run import OpenRun
from orchestrator.store.checkpoints.folder import Checkpoints
from orchestrator.workloads.script.session import Trained

_KEPT_ROWS = 64


def store_final_model(run: OpenRun, trained: Trained, step: int) -> str | None:
    """Store the model as the script left it. Return its `weights_sha256`, or None if it is not built."""
    model = trained.model
    if keras.backend.backend() != "tensorflow" or not model.weights:
        return None
    state = TrainingState({"model": model}, {})
    checkpoints = Checkpoints(run.recorder.files, keep=1, before_writing=run.recorder.sync)
    checkpoints.save(state.snapshot(Progress(step=step, total_steps=step)))
    checkpoints.wait()
    checkpoints.close()
    takes_arrays = all(
        isinstance(each, np.ndarray) and each.dtype.kind in "biuf" and each.ndim
        for each in tf.nest.flatten(trained.inputs)
    )
    if takes_arrays and type(model).call is not keras.Model.call:  # a GAN has none
        _store_prediction(run.recorder.files, trained, state)
        write_model(run.recorder.files, checkpoints.path(step), run.recorder.id)
    return state.weights_sha256()


def _store_prediction(files: Path, trained: Trained, state: TrainingState) -> None:
    arrays = tf.nest.flatten(trained.inputs)
    named = zip(_names(trained.inputs, len(arrays)), arrays, strict=True)
    columns = [ArrayColumn(name, list(each.shape[1:]), each.dtype.name) for name, each in named]
    preprocessor = Preprocessor(columns, None)
    with whole_folder(files / PREPROCESSOR) as folder:
        preprocessor.save(folder)
    fields = preprocessor.fields.items()
    signature = {name: tf.TensorSpec([None, *field.shape], field.dtype) for name, field in fields}
    task = ModelOutputs(trained.model, trained.inputs, preprocessor)
    export_graph(task, None, signature, state, files / GRAPH)
    task.write_config(files / KERAS_CONFIG)
    with whole_file(files.parent / FIRST_BATCH) as unfinished, unfinished.open("wb") as file:
        np.savez(file, *(each[:_KEPT_ROWS] for each in arrays))  # for `export` to check on


def _names(inputs: Any, count: int) -> list[str]:
    if isinstance(inputs, Mapping) and len(inputs) == count:
        return [str(name) for name in sorted(inputs)]
    if count == 1:
        return ["x"]
    return [f"x{place}" for place in range(count)]
