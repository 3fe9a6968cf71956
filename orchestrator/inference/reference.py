"""A run's own model, as the reference for a copy of it: an export, or the Keras model built anew."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orchestrator.config.data import DataSettings
from orchestrator.data.cache.arrays import ArrayRows, Arrays, Ragged, offsets_of
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.dataset import Dataset
from orchestrator.data.fields import END, Batch, Field, Rows, input_fields, row_count
from orchestrator.data.negatives import with_negatives
from orchestrator.engine.evaluation import evaluation_batch_size
from orchestrator.inference.finite import require_finite_predictions
from orchestrator.inference.graph import Graph
from orchestrator.inference.member import Member
from orchestrator.inference.model_files import GRAPH, PREPROCESSOR, ModelFiles
from orchestrator.inference.outputs import as_text, in_user_terms
from orchestrator.inference.runtime import cause_of
from orchestrator.redaction import with_environment
from orchestrator.tasks.inputs import evenly_spread

TOLERANCE = 1e-4
_SAMPLE_ROWS = 64
_MEASURED_ROWS = 10_000


class Mismatch(Exception):
    """The copy answers differently. The message says how."""


@dataclass(frozen=True)
class ReferenceRows:
    splits: Mapping[str, Rows]
    why_made_up: str | None = None


@dataclass
class Agreement:
    """`random_outputs` differ between two calls of the run itself, so they were not compared."""

    rows: int = 0
    largest_difference: float = 0.0
    random_outputs: list[str] = field(default_factory=list)


class ReferenceModel(Member):
    """A member that runs the graph which its run has stored."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.is_script = bool(files.config.get("script", {}).get("path"))
        self.graph = Graph(files.parts[GRAPH], files.checkpoint)
        preprocessor = Preprocessor.load(files.parts[PREPROCESSOR])
        trainer = files.config["trainer"]
        size = evaluation_batch_size(preprocessor.fields, trainer["batch_size"], trainer["accumulate"] or 1)
        super().__init__(files.address, files.checkpoint.step, files.parts, preprocessor, self.graph, size)

    def own_dataset(self, describe: bool) -> Dataset:
        """Prepare the data that the run's config names, encoded as the run encodes it."""
        from orchestrator.data.prepare import prepare
        from orchestrator.data.read.sources.source import with_own_downloads

        settings = DataSettings(**with_environment(self.files.config["data"]))
        settings = with_own_downloads(settings, self.files.data_fingerprint)
        return prepare(settings, preprocessor=self.preprocessor, describe=describe)

    @property
    def negatives(self) -> Any:
        return self.files.config["data"]["negatives"]

    @functools.cached_property
    def data(self) -> ReferenceRows:
        """Return the run's own rows, or made-up ones if they are gone: a run must stay usable without."""
        fields = self.preprocessor.fields
        first_batch = self.files.first_batch
        if not self.is_script:
            try:
                dataset = self.own_dataset(describe=False)
                if dataset.preprocessor.fields == fields:
                    return ReferenceRows(with_negatives(dataset.splits, self.negatives))
                reason = "its columns have changed"
            except Exception as error:  # a `data.source` may raise anything
                reason = cause_of(error)
        elif first_batch and first_batch.exists():
            with np.load(first_batch) as stored:
                arrays = {name: stored[f"arr_{position}"] for position, name in enumerate(fields)}
            return ReferenceRows({"train": ArrayRows(arrays)})
        else:
            reason = "a script's rows are kept only where it ran"
        return ReferenceRows(dict.fromkeys(("train", "validation"), _made_up(fields)), reason)

    def sample(self) -> Iterator[Batch]:
        """Yield one row alone, then rows from all over a split, with its shortest and longest texts."""
        rows = self.data.splits.get("validation") or self.data.splits["train"]
        chosen = [evenly_spread(len(rows), _SAMPLE_ROWS)]
        measured = evenly_spread(len(rows), _MEASURED_ROWS)
        for name, column in input_fields(self.preprocessor.fields).items():
            if column.ragged:
                lengths = rows.lengths(name, measured)
                chosen.append(measured[[lengths.argmin(), lengths.argmax()]])
        index = np.unique(np.concatenate(chosen))
        yield rows.take(index[:1])
        for start in range(1, len(index), self.batch_size):
            yield rows.take(index[start : start + self.batch_size])

    def compare(self, copy: Callable[[Batch], Batch], batches: Iterable[Batch]) -> Agreement:
        """Run both on the batches.

        Raises:
            Mismatch: An output is missing, has another shape, or differs by more than `TOLERANCE`.
            UserError: The run's own predictions are not finite, so that equal ones would show nothing.
        """
        agreement = Agreement()
        for batch in batches:
            expected = self._run(batch)
            found = copy(batch)
            answers = in_user_terms(expected, self.preprocessor)
            require_finite_predictions(answers, self.files.name, agreement.rows)
            agreement.rows += row_count(batch)
            for name, values in expected.items():
                if name not in found:
                    raise Mismatch(f"it has no output {name}")
                difference = _difference(values, found[name])
                if difference <= TOLERANCE:
                    agreement.largest_difference = max(agreement.largest_difference, difference)
                elif name not in agreement.random_outputs:
                    if _difference(values, self._run(batch)[name]) <= TOLERANCE:
                        raise Mismatch(_how_it_differs(name, values, found[name], difference))
                    agreement.random_outputs.append(name)
        agreement.random_outputs.sort()
        return agreement

    def _run(self, batch: Batch) -> Batch:
        return self.graph.run(batch, self.graph.options)


def _how_it_differs(name: str, expected: np.ndarray, found: np.ndarray, difference: float) -> str:
    if expected.shape != found.shape:
        return f"its {name} has the shape {found.shape}, and the run's {expected.shape}"
    if expected.dtype.kind == "f":
        return f"its {name} differs from the run's by {difference:.2g}"
    return f"its {name} differs from the run's in {difference:.2%} of its values"


def _difference(expected: np.ndarray, found: np.ndarray) -> float:
    """Return the largest difference of floats, in units of the column's largest value where that exceeds 1.

    For ids it is the share that differs: rounding may turn a near tie between two classes either way.
    """
    if expected.shape != found.shape:
        return np.inf
    expected = np.atleast_1d(expected)
    found = np.atleast_1d(found)
    if expected.dtype.kind != "f":
        # One runtime gives text as bytes, and another as str.
        return float(np.sum(as_text(expected) != as_text(found)) / max(expected.size, 1))
    is_finite = np.isfinite(expected)
    if not np.array_equal(expected[~is_finite], found[~is_finite], equal_nan=True):
        return np.inf
    expected = np.where(is_finite, expected, 0).astype(np.float64)
    gaps = np.abs(expected - np.where(is_finite, found, 0)) / np.abs(expected).max(axis=0, initial=1)
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))


def _made_up(fields: Mapping[str, Field]) -> Rows:
    """Return random rows that each field can hold."""
    random = np.random.default_rng(0)
    offsets = offsets_of(random.integers(1, 9, _SAMPLE_ROWS))
    arrays: Arrays = {}
    for name, column in fields.items():
        if column.ragged:
            arrays[name] = Ragged(_random_values(random, column, [offsets[-1]]), offsets)
        else:
            shape = [_SAMPLE_ROWS, *(size or 1 for size in column.shape)]
            arrays[name] = _random_values(random, column, shape)
    return ArrayRows(arrays)


def _random_values(random: np.random.Generator, column: Field, shape: list[int]) -> np.ndarray:
    if column.kind in ("numbers", "number", "array", "weight") and np.dtype(column.dtype).kind == "f":
        return random.random(shape).astype(column.dtype)
    if column.kind == "tokens":
        return random.integers(END + 1, column.sizes[0], shape).astype(column.dtype)
    bounds: dict[str, Any] = {"image": 256, "categories": column.sizes}
    return random.integers(0, bounds.get(column.kind, 2), shape).astype(column.dtype)
