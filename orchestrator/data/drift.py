"""How far a dataset's training rows lie from the scaling of its numbers, which another run fitted."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from orchestrator.data.columns.numeric import Standardised
from orchestrator.data.dataset import Dataset
from orchestrator.data.fields import TARGET

SAMPLE_ROWS = 1000
# In standard deviations. The rows that a scaling was fitted to have their median within 1, and the middle 80%
# within 3 of it, whatever their distribution.
_FAR_SHIFT, _FAR_SPREAD = 3, 5
_NARROW_SPREAD = 0.01


@dataclass(frozen=True)
class Drift:
    """A column's median in its own units, and in standard deviations: its `shift` from the kept mean, half
    the `spread` of its middle 80%, and half its whole `extent`."""

    name: str
    median: float
    mean: float
    scale: float
    shift: float
    spread: float
    extent: float

    @property
    def is_far(self) -> bool:
        return self.shift > _FAR_SHIFT or self.spread > _FAR_SPREAD

    @property
    def is_squeezed(self) -> bool:
        """Rare outliers do this to the rows that the scaling was fitted to as well."""
        return self.spread > 0 and self.extent < _NARROW_SPREAD

    def __str__(self) -> str:
        return (
            f"{self.name} lies at {self.median:.4g} ± {self.spread * self.scale:.3g}, "
            f"and is scaled for {self.mean:.4g} ± {self.scale:.3g}"
        )


def measure_drift(dataset: Dataset) -> list[Drift]:
    """One for each scaled column, the target included, from a sample of the training rows."""
    preprocessor, rows = dataset.preprocessor, dataset.splits["train"]
    inputs = [column for column in preprocessor.columns if isinstance(column, Standardised)]
    target = preprocessor.target_column
    if not inputs and not isinstance(target, Standardised):
        return []
    batch = rows.take(np.unique(np.linspace(0, len(rows) - 1, SAMPLE_ROWS).astype(np.int64)))

    def drifts() -> Iterator[Drift]:
        start = 0
        for column in inputs:
            width = len(column.mean)
            values = batch["numbers"][:, start : start + width + column.marks_missing]
            start += values.shape[1]
            present = values[values[:, width] == 0, :width] if column.marks_missing else values
            if len(present):
                yield _drift(column, present)
        if isinstance(target, Standardised):
            yield _drift(target, batch[TARGET].reshape(len(batch[TARGET]), -1))

    return list(drifts())


def _drift(column: Standardised, values: np.ndarray) -> Drift:
    """Of a vector, that of the position that is farthest off."""
    least, low, median, high, most = np.percentile(values.astype(np.float64), [0, 10, 50, 90, 100], axis=0)
    spread = (high - low) / 2
    at = int(np.maximum(abs(median) / _FAR_SHIFT, spread / _FAR_SPREAD).argmax())
    mean, scale = column.mean[at], column.scale[at]
    extent = (most[at] - least[at]) / 2
    return Drift(column.name, mean + median[at] * scale, mean, scale, abs(median[at]), spread[at], extent)
