"""Store a script's last model as any run's is stored, so that `predict` and `export` work on it."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.checkpoints.folder import Checkpoints, file_name
from orchestrator.data.columns.lists import ArrayColumn
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.files import whole_folder
from orchestrator.inference.graph import export_graph
from orchestrator.inference.mlflow_model import write_model
from orchestrator.inference.model_files import GRAPH, PREPROCESSOR
from orchestrator.run.open_run import OpenRun
from orchestrator.scripts.session import Trained
from orchestrator.tasks.base import Task
from orchestrator.tasks.sums import Tensors
from orchestrator.training.progress import Progress
from orchestrator.training.state import TrainingState


class ModelOutputs(Task):
    """Predicts as `model.predict` does."""

    def __init__(self, model: keras.Model, inputs: Any, preprocessor: Preprocessor) -> None:
        self.models, self.optimizers, self.fields = {"model": model}, {}, preprocessor.fields
        self._structure = inputs

    def predict(self, batch: Tensors) -> Tensors:
        inputs = tf.nest.pack_sequence_as(self._structure, [batch[name] for name in self.fields])
        outputs = self.model.predict_step((inputs,))
        return outputs if isinstance(outputs, Mapping) else {"output": outputs}  # type: ignore[return-value]


def store_final_model(run: OpenRun, trained: Trained, step: int) -> str | None:
    """The model is stored as the script left it. Returns its `weights_sha256`, or None if it is not built."""
    model, files = trained.model, run.recorder.files
    if keras.backend.backend() != "tensorflow" or not model.weights:
        return None
    state, checkpoints = (
        TrainingState({"model": model}, {}),
        Checkpoints(files, keep=1, before_writing=run.recorder.sync),
    )
    checkpoints.save(state.snapshot(Progress(step=step, total_steps=step)))
    checkpoints.wait()
    checkpoints.close()
    arrays = tf.nest.flatten(trained.inputs)
    takes_arrays = all(
        isinstance(each, np.ndarray) and each.dtype.kind in "biuf" and each.ndim for each in arrays
    )
    if takes_arrays and type(model).call is not keras.Model.call:  # a GAN has none
        names = _names(trained.inputs, len(arrays))
        columns = [
            ArrayColumn(name, list(each.shape[1:]), each.dtype.name)
            for name, each in zip(names, arrays, strict=True)
        ]
        preprocessor = Preprocessor(columns, None)
        with whole_folder(files / PREPROCESSOR) as folder:
            preprocessor.save(folder)
        signature = {
            name: tf.TensorSpec([None, *field.shape], field.dtype)
            for name, field in preprocessor.fields.items()
        }
        export_graph(ModelOutputs(model, trained.inputs, preprocessor), None, signature, state, files / GRAPH)
        write_model(files, files / file_name(step), run.recorder.id)
    return state.weights_sha256()


def _names(inputs: Any, count: int) -> list[str]:
    if isinstance(inputs, Mapping) and len(inputs) == count:
        return [str(name) for name in sorted(inputs)]
    return ["x"] if count == 1 else [f"x{place}" for place in range(count)]
