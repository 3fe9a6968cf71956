"""From raw rows to predictions in the user's terms, whatever runs the model. This imports no TensorFlow."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.config.user_code import code_root
from orchestrator.data.batches import in_order
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.columns.records import Records, spread, with_malformed_rows
from orchestrator.data.columns.target import PREDICTION, Columns
from orchestrator.data.fields import Rows
from orchestrator.data.read.tables.arrays import to_arrow
from orchestrator.errors import UserError, did_you_mean
from orchestrator.inference.finite import require_finite_predictions
from orchestrator.inference.model_files import CODE
from orchestrator.inference.outputs import EMBEDDING, holds_label_lists, in_user_terms, joined
from orchestrator.inference.runtime import Runtime
from orchestrator.terminal import note


class Predictor:
    """`data` is a path, or rows: a list of dicts, a dict of columns, a DataFrame or an Arrow table. For a
    model with one input it may be a list of texts or images, or an array. A lone `str` is always a path."""

    run_id: str
    name: str
    step: int
    description: str

    def __init__(
        self, parts: Mapping[str, Path], preprocessor: Preprocessor, runtime: Runtime, batch_size: int
    ) -> None:
        self._parts, self._preprocessor = parts, preprocessor
        self._runtime, self._batch_size = runtime, batch_size

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.description}>"

    @property
    def inputs(self) -> list[str]:
        """The columns that it takes."""
        return list(self._preprocessor.raw_kinds)

    @property
    def classes(self) -> list[str]:
        return list(self._preprocessor.classes)

    @property
    def can_chat(self) -> bool:
        return len(self.inputs) == 1 and "tokens" in self._runtime.output_names

    def predict(self, data: Any, embeddings: bool = False, **options: float) -> Columns:
        """Arrays by name, starting with `prediction`. `options` are the task's, such as `beam`."""
        pieces = self._encoded(data, may_skip=False)  # an array has no way to show a missing prediction
        parts = [self._predict(rows, embeddings, options) for rows in pieces]
        columns = {name: joined([part[name] for part in parts]) for name in parts[0]}
        require_finite_predictions(columns, self.name)
        return columns

    def stream(
        self, path: str | os.PathLike[str], embeddings: bool = False, **options: float
    ) -> Iterator[pa.Table]:
        """The input's columns and the predictions, piece by piece, for files of any size.

        A bad row that the run skips keeps its place, and its predictions are null.
        """
        rows_before = 0
        predictions: dict[str, pa.Array] = {}
        waiting = []  # pieces of bad rows alone, until a prediction shows which columns they need
        for table, kept, rows in with_malformed_rows(self._read(path)):
            waiting.append((table, kept))
            if kept.any():
                columns = self._predict(rows, embeddings, options)
                require_finite_predictions(columns, self.name, rows_before)
                is_first = not predictions
                predictions = {name: arrow_column(values) for name, values in columns.items()}
                if is_first:
                    for name, free in _new_names(table, predictions).items():
                        note(f"The input has a column {name} of its own, which is written as {free}.")
            rows_before += len(table)
            while predictions and waiting:
                yield _beside(*waiting.pop(0), predictions)

    def reply(self, text: str, **options: float) -> str:
        if not self.can_chat:
            raise UserError(f"{self.name} does not answer text with text. Use predict.")
        return str(self.predict([text], False, **options)[PREDICTION][0])

    def embed(self, texts: list[str], column: str | None = None) -> np.ndarray:
        """A unit vector for each text, as a text of `column`, which is the first input unless named."""
        column = column or self.inputs[0]
        if column not in self.inputs:
            raise UserError(f"{self.name} has no input {column}. {did_you_mean(column, self.inputs)}")
        texts = [texts] if isinstance(texts, str) else texts
        columns = self.predict(dict.fromkeys(self.inputs, texts), embeddings=True)
        return next(
            columns[name]
            for name in (f"{EMBEDDING}_{column}", *columns)
            if name in columns and name.startswith(EMBEDDING)
        )

    def check_options(self, options: dict[str, float]) -> dict[str, float]:
        """All the task's options, with these in place of their defaults."""
        defaults = self._runtime.options
        for name, value in options.items():
            if name not in defaults:
                raise UserError(f"{self.name} has no option {name}. {did_you_mean(name, defaults)}".strip())
            least = min(defaults[name], 1)
            if isinstance(defaults[name], int) and not (float(value).is_integer() and value >= least):
                raise UserError(f"{name}={value} is not possible: it must be a whole number from {least} up.")
        return {name: type(default)(options.get(name, default)) for name, default in defaults.items()}

    def _encoded(self, data: Any, with_target: bool = False, may_skip: bool = True) -> Iterable[Rows]:
        if isinstance(data, str | os.PathLike):
            return (piece.rows for piece in self._read(data, with_target, may_skip) if piece.kept.any())
        if hasattr(data, "iloc") and hasattr(data, "columns"):
            # Column by column: Arrow refuses a whole DataFrame for one column of mixed values.
            data = {
                name: cells.astype(object).where(cells.notna(), None).tolist() for name, cells in data.items()
            }
        elif isinstance(data, Mapping) and any(map(np.isscalar, data.values())):
            data = [data]
        elif with_target and isinstance(data, tuple) and len(data) == len(self.inputs) + 1:
            data = dict(zip([*self.inputs, self._preprocessor.target], data, strict=True))  # Keras's (x, y)
        if not hasattr(data, "__len__"):
            raise UserError(f"Cannot take rows from {type(data).__name__}. Pass a list, also for one row.")
        if not all(map(len, data.values() if isinstance(data, Mapping) else [data])):
            raise UserError("The input has no rows.")
        with self._own_code():
            return [self._preprocessor.encode(data, with_target)]

    def _read(
        self, path: str | os.PathLike[str], with_target: bool = False, may_skip: bool = True
    ) -> Iterator[Records]:
        preprocessor = self._preprocessor
        if preprocessor.skips_bad_rows and not may_skip:
            preprocessor = dataclasses.replace(preprocessor, skips_bad_rows=False)
        pieces = preprocessor.records(os.path.expanduser(path), with_target)
        is_empty = True
        while True:
            with self._own_code():  # not across the yield: the caller may run other code there
                piece = next(pieces, None)
            if piece is None:
                break
            is_empty = is_empty and not piece.kept.any()
            yield piece
        if is_empty:
            raise UserError(f"{path} has no rows.")

    def _predict(self, rows: Rows, embeddings: bool, options: dict[str, float]) -> Columns:
        runtime, options = self._runtime, self.check_options(options)
        if embeddings and not any(name.startswith(EMBEDDING) for name in runtime.output_names):
            raise UserError(f"{self.name} gives no embeddings. Runs of pairs and similarity do.")
        parts: list[Columns] = []
        for batch in in_order(rows, max(1, self._batch_size // int(options.get("beam", 1)))):
            outputs = runtime.run(batch, options)
            count = len(next(iter(batch.values())))
            for name, values in outputs.items():
                if np.shape(values)[:1] != (count,):
                    raise UserError(
                        f"The task's predict must give {name} for each row, not {np.shape(values)}."
                    )
            parts.append(in_user_terms(outputs, self._preprocessor, embeddings))
        return {name: joined([part[name] for part in parts]) for name in parts[0]}

    def _own_code(self) -> contextlib.AbstractContextManager[None]:
        """The user's preparation step comes from the run's copy."""
        code = self._parts.get(CODE)
        return code_root(code) if code else contextlib.nullcontext()


def arrow_column(values: np.ndarray) -> pa.Array:
    """One column of predictions, with a list in each cell where a row has several values."""
    if holds_label_lists(values):  # typed, as all the lists of a piece may be empty
        return pa.array(values, pa.list_(pa.string()))
    if values.ndim == 1:
        return to_arrow(values)
    rows, width, *inner = values.shape
    return pa.ListArray.from_arrays(
        np.arange(rows + 1) * width, arrow_column(values.reshape(rows * width, *inner))
    )


def _beside(table: pa.Table, kept: np.ndarray, predictions: Mapping[str, pa.Array]) -> pa.Table:
    """Return the table with the predictions in the rows that are `kept`."""
    table = table.rename_columns(_new_names(table, predictions))
    for name, values in predictions.items():
        if not kept.all():
            values = values.take(spread(kept))
        table = table.append_column(name, values)
    return table


def _new_names(table: pa.Table, predictions: Mapping[str, pa.Array]) -> dict[str, str]:
    """Return another name for each of the input's columns that has a prediction's."""
    taken = [*predictions, *table.column_names]
    names = {}
    for name in predictions:
        if name in table.column_names:
            names[name] = _free_name(name, taken)
            taken.append(names[name])
    return names


def _free_name(name: str, taken: list[str]) -> str:
    while name in taken:
        name = f"input_{name}"
    return name
