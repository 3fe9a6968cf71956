"""The run as the reference for a copy of its model: an export, or the Keras model built anew."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.data.batches import in_order
from orchestrator.data.cache.arrays import ArrayRows, Arrays, Ragged, offsets_of
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.fields import END, Batch, Field, Rows, input_fields
from orchestrator.data.negatives import with_negatives
from orchestrator.inference.finite import require_finite_predictions
from orchestrator.inference.graph import Graph
from orchestrator.inference.model_files import GRAPH, ModelFiles
from orchestrator.inference.outputs import in_user_terms
from orchestrator.inference.runtime import cause_of
from orchestrator.inference.scores import RunSettings, own_data

TOLERANCE = 1e-4
_SAMPLE_ROWS, _MEASURED_ROWS = 64, 10_000


class Mismatch(Exception):
    """The copy answers differently. The message says how."""


@dataclass(frozen=True)
class RunData:
    splits: Mapping[str, Rows]
    why_made_up: str | None = None


@dataclass(frozen=True)
class Agreement:
    """`random_outputs` differ between two calls of the run itself, so only their shapes were compared."""

    rows: int
    largest_difference: float
    random_outputs: list[str]


class Original:
    def __init__(self, files: ModelFiles, preprocessor: Preprocessor, settings: RunSettings) -> None:
        self.files, self.preprocessor, self.settings = files, preprocessor, settings
        self.graph = Graph(files.parts[GRAPH], files.checkpoint)

    @functools.cached_property
    def data(self) -> RunData:
        """The run's own rows. A run must stay usable without them, so rows are made up if they are gone."""
        files, fields = self.files, self.preprocessor.fields
        if not self.settings.is_script:
            try:
                dataset = own_data(self.preprocessor, self.settings, files.data_fingerprint, describe=False)
                if dataset.preprocessor.fields == fields:
                    return RunData(with_negatives(dataset.splits, self.settings.data["negatives"]))
                reason = "its columns have changed"
            except Exception as error:  # a `data.source` may raise anything
                reason = cause_of(error)
        elif files.first_batch and files.first_batch.exists():
            with np.load(files.first_batch) as stored:
                return RunData(
                    {"train": ArrayRows({name: stored[f"arr_{at}"] for at, name in enumerate(fields)})}
                )
        else:
            reason = "a script's rows are kept only where it ran"
        return RunData(dict.fromkeys(("train", "validation"), _made_up(fields)), reason)

    def sample(self) -> Iterator[Batch]:
        """One row alone, then rows from all over a split, with its shortest and longest texts."""
        rows = self.data.splits.get("validation") or self.data.splits["train"]
        chosen, measured = [_spread(len(rows), _SAMPLE_ROWS)], _spread(len(rows), _MEASURED_ROWS)
        for name, field in input_fields(self.preprocessor.fields).items():
            if field.ragged:
                lengths = rows.lengths(name, measured)
                chosen.append(measured[[lengths.argmin(), lengths.argmax()]])
        index, size = np.unique(np.concatenate(chosen)), self.settings.batch_size
        yield rows.take(index[:1])
        yield from (rows.take(index[start : start + size]) for start in range(1, len(index), size))

    def batches(self, pieces: Iterable[Rows]) -> Iterator[Batch]:
        return (batch for rows in pieces for batch in in_order(rows, self.settings.batch_size))

    def compare(self, copy: Callable[[Batch], Batch], batches: Iterable[Batch]) -> Agreement:
        """Run both on the batches.

        Raises:
            Mismatch: An output is missing, has another shape, or differs by more than `TOLERANCE`.
            UserError: The run's own predictions are not finite, so that equal ones would show nothing.
        """
        rows, largest, random = 0, 0.0, set[str]()
        for batch in batches:
            expected, found = self.graph.run(batch, self.graph.options), copy(batch)
            answers = in_user_terms(expected, self.preprocessor, embeddings=False)
            require_finite_predictions(answers, self.files.name, rows)
            rows += len(next(iter(batch.values())))
            for name, values in expected.items():
                if name not in found:
                    raise Mismatch(f"it has no output {name}")
                difference = _difference(values, found[name])
                if difference <= TOLERANCE:
                    largest = max(largest, difference)
                elif (
                    name in random
                    or _difference(values, self.graph.run(batch, self.graph.options)[name]) > TOLERANCE
                ):
                    random.add(name)
                elif values.shape != found[name].shape:
                    raise Mismatch(
                        f"its {name} has the shape {found[name].shape}, and the run's {values.shape}"
                    )
                else:
                    amount = (
                        f"by {difference:.2g}"
                        if values.dtype.kind == "f"
                        else f"in {difference:.2%} of its values"
                    )
                    raise Mismatch(f"its {name} differs from the run's {amount}")
        return Agreement(rows, largest, sorted(random))


def _difference(expected: np.ndarray, found: np.ndarray) -> float:
    """For floats the largest, in units of the column's largest value where that exceeds 1.

    For ids it is the share that differs: rounding may settle a near tie between two classes either way.
    """
    if expected.shape != found.shape:
        return np.inf
    if expected.dtype.kind == "O":  # one runtime gives text as bytes, and another as str
        expected, found = (
            np.array([_text(cell) for cell in each.flat], object) for each in (expected, found)
        )
    if expected.dtype.kind != "f":
        return float(np.sum(expected != found) / max(expected.size, 1))
    expected, is_finite = np.atleast_1d(expected), np.atleast_1d(np.isfinite(expected))
    found = np.atleast_1d(found)
    if not np.array_equal(expected[~is_finite], found[~is_finite], equal_nan=True):
        return np.inf
    expected, found = (np.where(is_finite, each, 0).astype(np.float64) for each in (expected, found))
    gaps = np.abs(expected - found) / np.abs(expected).max(axis=0, initial=1)
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))


def _text(cell: bytes | str) -> str:
    return cell.decode(errors="replace") if isinstance(cell, bytes) else cell


def _spread(total: int, most: int) -> np.ndarray:
    return np.linspace(0, total - 1, min(total, most)).astype(np.int64)


def _made_up(fields: Mapping[str, Field]) -> Rows:
    """Random rows that each field can hold."""
    random = np.random.default_rng(0)
    offsets = offsets_of(random.integers(1, 9, _SAMPLE_ROWS))
    arrays: Arrays = {}
    for name, field in fields.items():
        shape = [offsets[-1]] if field.ragged else [_SAMPLE_ROWS, *(size or 1 for size in field.shape)]
        if field.kind in ("numbers", "number", "array", "weight") and np.dtype(field.dtype).kind == "f":
            values: np.ndarray = random.random(shape)
        elif field.kind == "tokens":
            values = random.integers(END + 1, field.sizes[0], shape)
        else:
            bounds: dict[str, Any] = {"image": 256, "categories": field.sizes}
            values = random.integers(0, bounds.get(field.kind, 2), shape)
        values = values.astype(field.dtype)
        arrays[name] = Ragged(values, offsets) if field.ragged else values
    return ArrayRows(arrays)
