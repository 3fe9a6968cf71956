"""What `orchestrator.load` gives: a run's preprocessing and graph, over the weights of one checkpoint."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
import yaml

from orchestrator.config.trust import code_in_config
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.errors import UserError, did_you_mean
from orchestrator.inference.exports.folder import write_export
from orchestrator.inference.exports.keras_file import KERAS
from orchestrator.inference.exports.registry import DEFAULT_FORMAT, find_format
from orchestrator.inference.graph import Graph
from orchestrator.inference.model_files import CODE, CONFIG, GRAPH, PREPROCESSOR, ModelFiles
from orchestrator.inference.original import Original
from orchestrator.inference.predictor import Predictor
from orchestrator.inference.scores import read_settings, score_own_data, score_pieces
from orchestrator.runtime.devices.quiet import hidden_messages


class TrainedModel(Predictor):
    """A `Predictor` that has the run's own graph, and so can also be scored and exported.

    `require_trust` is told which of the run's code is about to run, and raises unless the user agrees.
    """

    def __init__(self, files: ModelFiles, require_trust: Callable[[str], None] | None = None) -> None:
        self._require_trust = require_trust
        self.run_id, self.name, self.step = files.run_id, files.name, files.checkpoint.step
        self.description = f"{files.choice} of {files.name}, from step {self.step:,}"
        self._files = files
        preprocessor = Preprocessor.load(files.parts[PREPROCESSOR])
        self._settings = read_settings(files, preprocessor.fields)
        self._graph = Graph(files.parts[GRAPH], files.checkpoint)
        super().__init__(files.parts, preprocessor, self._graph, self._settings.batch_size)
        with hidden_messages():
            tf.zeros(1)  # starts the runtime, which prints messages

    def evaluate(self, data: Any = None) -> dict[str, float]:
        """Scores on rows that have the target. With none, `val/...` and `test/...` on the run's own data."""
        scorer = self._graph.scorer
        if data is not None:
            return score_pieces(scorer, self._encoded(data, with_target=True), self._settings)
        self._check_code(builds_model=False)
        with self._own_code():
            return score_own_data(scorer, self._preprocessor, self._settings, self._files)

    def export(
        self, folder: str | os.PathLike[str], format: str = DEFAULT_FORMAT, check_on: Any = None
    ) -> None:
        """Write the model with its preprocessing. The folder is an MLflow model too, and `load` opens it.

        Args:
            folder: A new or empty folder.
            format: `savedmodel`, `keras`, `onnx` or `litert`.
            check_on: The rows on which the export must agree with the run, in any form that `predict` takes.
                By default they come from the run's own data.

        Raises:
            UserError: The model cannot be converted, or its export answers differently. No folder is left.
        """
        kind, given = find_format(format), None if check_on is None else self._encoded(check_on)
        self._check_code(builds_model=kind.name == KERAS.name)
        with self._own_code():
            write_export(self._original(), kind, Path(folder).expanduser(), given)

    def keras_model(self, name: str | None = None) -> keras.Model:
        """The Keras model, built anew from the run's copy of its code, with this checkpoint's weights.

        It takes and gives what it did in training: scaled arrays in, and logits or standardised numbers out.

        Args:
            name: One of the task's `models`. By default the first.

        Raises:
            UserError: The model cannot be built again, or then answers differently from the run.
        """
        # Here, because serving an export lacks the libraries that training needs.
        from orchestrator.inference.live_task import live_task

        self._check_code(builds_model=True)
        with self._own_code():
            task = live_task(self._original())
        if name is not None and name not in task.models:
            raise UserError(f"{self.name} has no model {name}. {did_you_mean(name, task.models)}")
        return task.model if name is None else task.models[name]

    def _check_code(self, builds_model: bool) -> None:
        """Call before the run's own data is read, or its model is built anew."""
        if self._require_trust is None:
            return
        values = yaml.safe_load(self._files.parts[CONFIG].read_bytes())
        if not builds_model:
            values = {"data": values["data"]}
        elif CODE in self._files.parts or self._settings.is_script:
            self._require_trust("the code of its model")
        if reasons := code_in_config(values, uses_own_modules=False):
            self._require_trust(", ".join(reasons))

    def _original(self) -> Original:
        return Original(self._files, self._preprocessor, self._settings)
