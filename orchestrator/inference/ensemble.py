"""The models of a cross-validation: each on the rows that it held out, and their average on new rows."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.batches import in_order
from orchestrator.data.columns.records import Records
from orchestrator.data.columns.target import PREDICTION, Columns
from orchestrator.data.fields import Rows
from orchestrator.errors import UserError
from orchestrator.inference.model_files import ModelFiles
from orchestrator.inference.outputs import EMBEDDING, holds_label_lists, in_user_terms
from orchestrator.inference.predictor import arrow_column
from orchestrator.inference.scores import joined
from orchestrator.inference.trained_model import TrainedModel
from orchestrator.terminal import note

_VOTED = {"tags", "mask"}  # outputs that hold a choice for each word or pixel


class FoldModel(TrainedModel):
    def with_predictions(self, table: pa.Table, rows: Rows) -> pa.Table:
        """`table`, with the predictions for `rows`, which are encoded already."""
        for name, values in self._predict(rows, False, {}).items():
            table = table.append_column(name, arrow_column(values))
        return table

    def encoded(self, data: Any, with_target: bool, may_skip: bool) -> Iterable[Rows]:
        """The rows of `data`, as this fold's preprocessor encodes them."""
        return self._encoded(data, with_target, may_skip)

    def read(self, path: str | os.PathLike[str], with_target: bool, may_skip: bool) -> Iterator[Records]:
        """A file's own columns beside this fold's encoding, piece by piece."""
        return self._read(path, with_target, may_skip)

    def outputs(self, rows: Rows, options: dict[str, float]) -> Columns:
        """The task's own outputs, without embeddings."""
        function, options = self._graph.predict, self.check_options(options)
        types = {name: spec.dtype.as_numpy_dtype for name, spec in function.specs()[0].items()}
        parts = [
            function({name: batch[name].astype(kind, copy=False) for name, kind in types.items()}, options)
            for batch in in_order(rows, self._settings.batch_size)
        ]
        names = [name for name in parts[0] if not name.startswith(EMBEDDING)]
        return {name: joined([part[name].numpy() for part in parts]) for name in names}


class Ensemble(TrainedModel):
    """Averages the folds' probabilities or numbers, and lets them vote on each word's tag or pixel's class.

    Each fold encodes the rows with its own preprocessor.
    """

    def __init__(
        self,
        run_id: str,
        name: str,
        folds: Sequence[ModelFiles],
        require_trust: Callable[[str], None] | None = None,
    ) -> None:
        super().__init__(folds[0], require_trust)
        self.folds = [FoldModel(files, require_trust) for files in folds]
        self.run_id, self.name, self.step = run_id, name, sum(fold.step for fold in self.folds)
        self.description = f"the {len(folds)} folds of {name}"

    def evaluate(self, data: Any = None) -> dict[str, float]:
        """The mean of the folds' scores, as the run has logged it."""
        scores = [fold.evaluate(data) for fold in self.folds]
        note("Each score is the mean of the folds' own, and not that of their averaged prediction.")
        return {name: float(np.mean([each[name] for each in scores])) for name in scores[0]}

    def export(self, folder: str | os.PathLike[str], format: str = "", check_on: Any = None) -> None:
        raise self._needs_one_model("an export holds one model")

    def keras_model(self, name: str | None = None) -> Any:
        raise self._needs_one_model("each has a Keras model of its own")

    def _encoded(self, data: Any, with_target: bool = False, may_skip: bool = True) -> Iterable[Any]:
        return zip(*(fold.encoded(data, with_target, may_skip) for fold in self.folds), strict=True)

    def _read(
        self, path: str | os.PathLike[str], with_target: bool = False, may_skip: bool = True
    ) -> Iterator[Records]:
        for pieces in zip(*(fold.read(path, with_target, may_skip) for fold in self.folds), strict=True):
            yield Records(pieces[0].chunk, pieces[0].kept, [piece.rows for piece in pieces])

    def _predict(self, rows: Any, embeddings: bool, options: dict[str, float]) -> Columns:
        """`rows` has the same rows as each fold encodes them."""
        if embeddings:
            raise self._needs_one_model("their embeddings cannot be averaged")
        outputs = [fold.outputs(own, options) for fold, own in zip(self.folds, rows, strict=True)]
        if not outputs[0].keys() & {"output", *_VOTED}:
            return in_user_terms(self._mean(outputs), self._preprocessor, False)
        # Each fold has its own scale for a standardised number, and its own subwords for the tags.
        pairs = zip(self.folds, outputs, strict=True)
        columns = [in_user_terms(own, fold._preprocessor, False) for fold, own in pairs]
        if outputs[0].keys() & _VOTED:
            return {PREDICTION: majority([own[PREDICTION] for own in columns])}
        return self._mean(columns)

    def _mean(self, outputs: list[Columns]) -> Columns:
        if not outputs[0] or any(values.dtype.kind != "f" for values in outputs[0].values()):
            raise self._needs_one_model("only probabilities and numbers can be averaged")
        return {
            name: np.mean([each[name] for each in outputs], axis=0, dtype=np.float64).astype(values.dtype)
            for name, values in outputs[0].items()
        }

    def _needs_one_model(self, reason: str) -> UserError:
        first = self.folds[0]
        return UserError(
            f"{self.name} has {len(self.folds)} folds, and {reason}.\n"
            f"Name one of them, such as {first.run_id[:12]} ({first.name}), or train without data.folds."
        )


def majority(choices: Sequence[np.ndarray]) -> np.ndarray:
    """At each place, what most of the folds chose. In a tie, the earliest fold among them decides."""
    if holds_label_lists(choices[0]):
        rows = ([np.array(labels, object) for labels in row] for row in zip(*choices, strict=True))
        return np.fromiter((majority(row).tolist() for row in rows), object)
    stacked = np.stack(choices)
    votes = np.stack([np.sum(stacked == own, axis=0, dtype=np.int16) for own in stacked])
    return np.take_along_axis(stacked, votes.argmax(axis=0)[None], axis=0)[0]
