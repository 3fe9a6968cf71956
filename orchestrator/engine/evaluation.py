"""Score a whole split. Training runs this on the task's own functions, and inference on their export."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from orchestrator.data.batches import in_order
from orchestrator.data.fields import Batch, Field, Rows
from orchestrator.engine.step_randomness import traced_from_seed
from orchestrator.tasks.base import Task
from orchestrator.tasks.sums import TOTAL_PREFIX, Tensors, split_measures, with_model_losses

_MOST_ROWS = 1024
_MOST_VALUES = 1 << 19


@dataclass(frozen=True)
class Scored:
    scores: dict[str, float]
    rows: dict[str, np.ndarray]


@dataclass(frozen=True)
class Scorer:
    """Two concrete functions, with no state between calls.

    Attributes:
        measure: From a batch and a seed to `{"sums": {name: [total, weight]}, "rows": {name: tensor}}`.
        finish: From a split's means and per-row tensors to its scores.
    """

    measure: Callable
    finish: Callable

    @property
    def names(self) -> list[str]:
        """The scores that a traced scorer gives."""
        return list(self.finish.structured_outputs)  # type: ignore[attr-defined]

    def __call__(self, batches: Iterable[Batch]) -> Scored:
        return self.scored(*self.gathered(self._results(batches)))

    def results(self, rows: Rows, batch_size: int) -> Iterator[dict[str, Tensors]]:
        """Yield what `measure` gives for each batch of a split, in order."""
        return self._results(in_order(rows, batch_size))

    def _results(self, batches: Iterable[Batch]) -> Iterator[dict[str, Tensors]]:
        for index, batch in enumerate(batches):
            # The seed is the same for every run and step, so that scores can be compared.
            yield self.measure(as_tensors(batch), tf.constant(np.array([0, index], np.int32)))

    def gathered(self, results: Iterable[Mapping]) -> tuple[dict[str, np.float32], dict[str, np.ndarray]]:
        """Return the means and the per-row arrays of all the batches."""
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        parts = defaultdict(list)
        totals: dict[str, np.ndarray] = {}
        for measured in results:
            for name, pair in measured["sums"].items():
                sums[name] += np.asarray(pair)
            for name, values in measured["rows"].items():
                if not name.startswith(TOTAL_PREFIX):
                    parts[name].append(np.asarray(values))
                elif name in totals:
                    totals[name] += np.asarray(values)
                else:
                    totals[name] = np.array(values)
        means = {name: np.float32(total / weight if weight else 0) for name, (total, weight) in sums.items()}
        return means, {name: np.concatenate(values) for name, values in parts.items()} | totals

    def scored(self, means: dict[str, np.float32], rows: dict[str, np.ndarray]) -> Scored:
        scores = self.finish(as_tensors(means), as_tensors(rows))
        return Scored({name: float(value) for name, value in scores.items()}, rows)


def trace_scorer(task: Task, signature: dict[str, tf.TensorSpec]) -> Scorer:
    def measure(batch: Tensors, seed: tf.Tensor) -> dict[str, Tensors]:
        sums, rows = split_measures(task.measure(batch, seed, False), batch)
        sums = with_model_losses(sums, task.models.values())
        return {"sums": {name: tf.stack(pair) for name, pair in sums.items()}, "rows": rows}

    def finish(means: Tensors, rows: Tensors) -> Tensors:
        return task.scores(means, rows)

    measuring = traced_from_seed(measure, signature, tf.TensorSpec([2], tf.int32))
    outputs = measuring.structured_outputs
    means = {name: tf.TensorSpec([], tf.float32) for name in outputs["sums"]}
    rows = {
        name: tf.TensorSpec([None, *values.shape[1:]], values.dtype)
        for name, values in outputs["rows"].items()
    }
    return Scorer(measuring, traced_from_seed(finish, means, rows, takes_seed=False))


def batch_signature(example: Batch, fields: Mapping[str, Field]) -> dict[str, tf.TensorSpec]:
    """Return the specs of batches like the example, with any number of rows and any length of text."""

    def shape(name: str) -> list[int | None]:
        if name in fields and fields[name].ragged:
            return [None, None, *example[name].shape[2:]]
        return [None, *example[name].shape[1:]]

    return {name: tf.TensorSpec(shape(name), values.dtype) for name, values in example.items()}


def as_tensors(arrays: Mapping[str, np.ndarray | np.generic]) -> Tensors:
    return {name: tf.convert_to_tensor(values) for name, values in arrays.items()}


def evaluation_batch_size(fields: Mapping[str, Field], batch_size: int, micro_batches: int = 1) -> int:
    """Return the rows to score at once: with no gradients to keep, several batches fit in the memory of one.

    Small rows of a fixed size come in more, or the calls would cost more than their work.
    """
    size = max(1, 4 * batch_size // micro_batches)
    if micro_batches > 1 or any(None in field.shape for field in fields.values()):
        return size
    row_values = sum(math.prod(filter(None, field.shape)) for field in fields.values())
    return max(size, min(_MOST_ROWS, _MOST_VALUES // row_values))
