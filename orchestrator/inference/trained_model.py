"""What `orchestrator.load` gives: a run's preprocessing and graph, over the weights of one checkpoint."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from orchestrator.config.trust import code_in_config
from orchestrator.data.fields import Rows
from orchestrator.errors import UserError, did_you_mean
from orchestrator.inference.ensemble import NotAveraged
from orchestrator.inference.exports.folder import write_export
from orchestrator.inference.exports.keras_file import KERAS
from orchestrator.inference.exports.registry import DEFAULT_FORMAT, find_format
from orchestrator.inference.model_files import CODE, ModelFiles
from orchestrator.inference.predictor import Predictor, arrow_column
from orchestrator.inference.reference import ReferenceModel
from orchestrator.inference.scores import score_data, score_own_data
from orchestrator.runtime.devices.loading import hidden_messages
from orchestrator.terminal import note


class TrainedModel(Predictor):
    """A `Predictor` that has the run's own graph, and so can also be scored and exported.

    `files` are those of the run, or of each of its folds. `require_trust` is told which of the run's code
    is about to run, and raises unless the user agrees.
    """

    _members: Sequence[ReferenceModel]

    def __init__(
        self,
        run_id: str,
        name: str,
        files: Sequence[ModelFiles],
        require_trust: Callable[[str], None] | None = None,
    ) -> None:
        super().__init__(run_id, name, list(map(ReferenceModel, files)), files[0].choice)
        self._require_trust = require_trust
        with hidden_messages():
            tf.zeros(1)  # starts the runtime, which prints messages

    def evaluate(self, data: Any = None) -> dict[str, float]:
        """Score rows that have the target. With none, return `val/...` and `test/...` on the run's own data.

        A run with folds gives the mean of their scores, as it has logged it.
        """
        if data is None:
            self._check_code(builds_model=False)
            scores = list(map(score_own_data, self._members))
        else:
            scores = [score_data(member, data) for member in self._members]
        if self._has_folds:
            note("Each score is the mean of the folds' own, and not that of their averaged prediction.")
        return {name: float(np.mean([each[name] for each in scores])) for name in scores[0]}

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
            UserError: The model cannot be converted, its folds cannot be averaged, or its export answers
                differently. No folder is left.
        """
        kind = find_format(format)
        self._check_code(builds_model=kind.name == KERAS.name)
        files = [member.files for member in self._members]
        try:
            write_export(self.run_id, self.name, files, kind, Path(folder).expanduser(), check_on)
        except NotAveraged as reason:
            raise self._needs_one_fold(reason) from None

    def keras_model(self, name: str | None = None) -> keras.Model:
        """Build the Keras model anew from the run's copy of its code, with this checkpoint's weights.

        It takes and gives what it did in training: scaled arrays in, and logits or standardised numbers out.

        Args:
            name: One of the task's `models`. By default the first.

        Raises:
            UserError: The model cannot be built again, or then answers differently from the run.
        """
        # Here, because serving an export lacks the libraries that training needs.
        from orchestrator.inference.live_task import live_task

        if self._has_folds:
            raise self._needs_one_fold("each has a Keras model of its own")
        self._check_code(builds_model=True)
        reference = ReferenceModel(self._members[0].files)
        with reference.own_code():
            task = live_task(reference)
        if name is None:
            return task.model
        if name not in task.models:
            raise UserError(f"{self.name} has no model {name}. {did_you_mean(name, task.models)}")
        return task.models[name]

    def _check_code(self, builds_model: bool) -> None:
        """Call before the run's own data is read, or its model is built anew."""
        if self._require_trust is None:
            return
        for member in self._members:
            config = member.files.config
            if not builds_model:
                config = {"data": config["data"]}
            elif CODE in member.parts or member.is_script:
                self._require_trust("the code of its model")
            if reasons := code_in_config(config, uses_own_modules=False):
                self._require_trust(", ".join(reasons))


def with_predictions(table: pa.Table, rows: Rows, files: ModelFiles) -> pa.Table:
    """Return the table with one model's predictions for `rows`, which are encoded already."""
    model = TrainedModel(files.run_id, files.name, [files])
    for name, values in model.predict_encoded([rows], False, {}).items():
        table = table.append_column(name, arrow_column(values))
    return table
