"""From raw rows to predictions in the user's terms, whatever runs the model. This imports no TensorFlow."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.columns.records import spread, with_malformed_rows
from orchestrator.data.columns.target import PREDICTION, Columns
from orchestrator.data.fields import Rows
from orchestrator.data.read.tables.arrays import to_arrow
from orchestrator.errors import UserError, did_you_mean
from orchestrator.inference.ensemble import NotAveraged, combined, common_rows, raw_kinds
from orchestrator.inference.finite import require_finite_predictions
from orchestrator.inference.member import Member
from orchestrator.inference.outputs import EMBEDDING, has_embeddings, holds_label_lists, joined
from orchestrator.terminal import note


class Predictor:
    """A model that predicts from raw rows, with a run's weights or with those of all its folds.

    `data` is a path, or rows: a list of dicts, a dict of columns, a DataFrame or an Arrow table. For a
    model with one input it may be a list of texts or images, or an array. A lone `str` is always a path.
    """

    def __init__(self, run_id: str, name: str, members: Sequence[Member], choice: str) -> None:
        self.run_id = run_id
        self.name = name
        self.step = sum(member.step for member in members)
        self.preprocessors = [member.preprocessor for member in members]
        self._members = members
        self._runtime = members[0].runtime  # the folds have the same options and outputs
        self._has_folds = len(members) > 1
        self.description = f"{choice} of {name}, from step {self.step:,}"
        if self._has_folds:
            self.description = f"the {len(members)} folds of {name}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.description}>"

    @property
    def inputs(self) -> list[str]:
        """Return the names of the columns that it takes."""
        return list(raw_kinds(self.preprocessors))

    @property
    def classes(self) -> list[str]:
        return list(self.preprocessors[0].classes)

    @property
    def can_chat(self) -> bool:
        return len(self.inputs) == 1 and "tokens" in self._runtime.output_names

    def predict(self, data: Any, embeddings: bool = False, **options: float) -> Columns:
        """Return arrays by name, starting with `prediction`. `options` are the task's, such as `beam`."""
        # An array has no way to show a missing prediction.
        pieces = [member.encode(data, may_skip=False) for member in self._members]
        parts = [self.predict_encoded(rows, embeddings, options) for rows in zip(*pieces, strict=True)]
        columns = joined(parts)
        require_finite_predictions(columns, self.name)
        return columns

    def stream(
        self, path: str | os.PathLike[str], embeddings: bool = False, **options: float
    ) -> Iterator[pa.Table]:
        """Yield the input's columns and the predictions, piece by piece, for files of any size.

        A bad row that the run skips keeps its place, and its predictions are null.
        """
        pieces = zip(*(member.read(path) for member in self._members), strict=True)
        rows_before = 0
        predictions: dict[str, pa.Array] = {}
        waiting = []  # pieces of bad rows alone, until a prediction shows which columns they need
        for table, kept, rows in with_malformed_rows(map(common_rows, pieces)):
            waiting.append((table, kept))
            if kept.any():
                columns = self.predict_encoded(rows, embeddings, options)
                require_finite_predictions(columns, self.name, rows_before)
                if not predictions:
                    for name, free in _new_names(table, columns).items():
                        note(f"The input has a column {name} of its own, which is written as {free}.")
                predictions = {name: arrow_column(values) for name, values in columns.items()}
            rows_before += len(table)
            while predictions and waiting:
                yield _beside(*waiting.pop(0), predictions)

    def predict_encoded(self, rows: Sequence[Rows], embeddings: bool, options: dict[str, float]) -> Columns:
        """Predict from the same rows, as each member's preprocessor has encoded them."""
        options = self.check_options(options)
        if embeddings and not has_embeddings(self._runtime.output_names):
            raise UserError(f"{self.name} gives no embeddings. Runs of pairs and similarity do.")
        size = max(1, self._members[0].batch_size // int(options.get("beam", 1)))
        batches = [
            member.outputs(own, size, options) for member, own in zip(self._members, rows, strict=True)
        ]
        try:
            return joined(
                [combined(each, self.preprocessors, embeddings) for each in zip(*batches, strict=True)]
            )
        except NotAveraged as reason:
            raise self._needs_one_fold(reason) from None

    def reply(self, text: str, **options: float) -> str:
        if not self.can_chat:
            raise UserError(f"{self.name} does not answer text with text. Use predict.")
        return str(self.predict([text], False, **options)[PREDICTION][0])

    def embed(self, texts: list[str], column: str | None = None) -> np.ndarray:
        """Return a unit vector for each text, as a text of `column`, which by default is the first input."""
        column = column or self.inputs[0]
        if column not in self.inputs:
            raise UserError(f"{self.name} has no input {column}. {did_you_mean(column, self.inputs)}")
        if isinstance(texts, str):
            texts = [texts]
        columns = self.predict(dict.fromkeys(self.inputs, texts), embeddings=True)
        first = next(values for name, values in columns.items() if name.startswith(EMBEDDING))
        return columns.get(f"{EMBEDDING}_{column}", first)

    def check_options(self, options: dict[str, float]) -> dict[str, float]:
        """Return all the task's options, with these in place of their defaults."""
        defaults = self._runtime.options
        for name, value in options.items():
            if name not in defaults:
                raise UserError(f"{self.name} has no option {name}. {did_you_mean(name, defaults)}".strip())
            least = min(defaults[name], 1)
            if isinstance(defaults[name], int) and not (float(value).is_integer() and value >= least):
                raise UserError(f"{name}={value} is not possible: it must be a whole number from {least} up.")
        return {name: type(default)(options.get(name, default)) for name, default in defaults.items()}

    def _needs_one_fold(self, reason: object) -> UserError:
        return UserError(
            f"{self.name} has {len(self._members)} folds, and {reason}.\n"
            f"Name one of them, such as {self._members[0].address}, or train without data.folds."
        )


def arrow_column(values: np.ndarray) -> pa.Array:
    """Return one column of predictions, with a list in each cell where a row has several values."""
    if holds_label_lists(values):  # typed, as all the lists of a piece may be empty
        return pa.array(values, pa.list_(pa.string()))
    if values.ndim == 1:
        return to_arrow(values)
    rows, width, *inner = values.shape
    cells = arrow_column(values.reshape(rows * width, *inner))
    return pa.ListArray.from_arrays(np.arange(rows + 1) * width, cells)


def _beside(table: pa.Table, kept: np.ndarray, predictions: Mapping[str, pa.Array]) -> pa.Table:
    """Return the table with the predictions in the rows that are `kept`."""
    table = table.rename_columns(_new_names(table, predictions))
    for name, values in predictions.items():
        if not kept.all():
            values = values.take(spread(kept))
        table = table.append_column(name, values)
    return table


def _new_names(table: pa.Table, predictions: Mapping[str, Any]) -> dict[str, str]:
    """Return another name for each of the input's columns that has a prediction's."""
    names: dict[str, str] = {}
    for name in predictions:
        if name in table.column_names:
            free = name
            while free in (*predictions, *table.column_names, *names.values()):
                free = f"input_{free}"
            names[name] = free
    return names
