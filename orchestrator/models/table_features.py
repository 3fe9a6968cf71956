"""The columns of a table as learned features: scaled and embedded numbers, and embedded categories."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from orchestrator.models.averaged_weight import AveragedWeight

_CLIP = 3.0  # in interquartile ranges from the median
_FARTHEST = 1e4  # keeps the square of an outlier finite
_MOST_ONE_HOT = 17  # ids of a category, with the one for a missing value
_STEPS_GAIN = 3.0


class NumberEmbedding(keras.Layer):
    """Gives each number robustly scaled and smoothly clipped, and `width` learned functions of it.

    Each function is piecewise linear between the column's quantiles, which `adapt` sets.
    """

    def __init__(self, columns: int, bins: int, width: int) -> None:
        # In half precision, the values of a column that has an outlier would all be equal.
        super().__init__(name="numbers", dtype="float32")
        self.center = self.add_weight((columns,), "zeros", trainable=False, name="center")
        self.gain = self.add_weight((columns,), "ones", trainable=False, name="gain")
        self.bin_starts = self.add_weight((columns, bins), "zeros", trainable=False, name="bin_starts")
        self.bin_gains = self.add_weight((columns, bins), "zeros", trainable=False, name="bin_gains")
        self.slopes = AveragedWeight(
            (columns, width), keras.initializers.RandomUniform(-0.5, 0.5), name="slopes"
        )
        # From zero, so that a function bends only where the rows ask for it.
        self.steps = AveragedWeight((columns, bins, width), "zeros", name="steps", gain=_STEPS_GAIN)

    def build(self, _shape: Any) -> None:
        """The weights are there from the start."""

    def adapt(self, numbers: np.ndarray) -> None:
        """Take the scaling and the bins from training rows, given as [rows, columns]."""
        numbers = numbers.astype(np.float64)
        least, lower, median, upper, most = np.quantile(numbers, [0, 0.25, 0.5, 0.75, 1], axis=0)
        self.center.assign(median)
        self.gain.assign(_reciprocal(np.where(upper > lower, upper - lower, (most - least) / 2)))
        scaled = ops.convert_to_numpy(self._scaled(numbers.astype(np.float32)))
        edges = np.quantile(
            scaled, np.linspace(0, 1, self.bin_starts.shape[1] + 1), axis=0, method="nearest"
        ).T
        self.bin_starts.assign(edges[:, :-1])
        self.bin_gains.assign(_reciprocal(np.diff(edges)))

    def call(self, numbers: Any, training: bool = False) -> Any:
        scaled = self._scaled(numbers)
        filled = ops.clip((scaled[..., None] - self.bin_starts) * self.bin_gains, 0, 1)
        centered = (filled - 0.5) * ops.sign(self.bin_gains)
        slopes = self.slopes.read(training)
        steps = self.steps.read(training)
        embedded = scaled[..., None] * slopes + ops.einsum("rcb,cbw->rcw", centered, steps)
        columns, width = slopes.shape
        return ops.concatenate([scaled, ops.reshape(embedded, (-1, columns * width))], axis=1)

    def _scaled(self, numbers: Any) -> Any:
        scaled = ops.clip((numbers - self.center) * self.gain, -_FARTHEST, _FARTHEST)
        return scaled * ops.rsqrt(1 + ops.square(scaled / _CLIP))


class TableFeatures(keras.Layer):
    """Embeds the numbers of a row, and its categories of many values. Other categories stay one-hot.

    Args:
        size: The length of a row.
        one_hot_spans: Where each category starts and stops in a row. The rest are numbers.
        bins: Into how many parts the range of a number is cut.
        number_width: The size of a number's embedding.
        category_width: The size of a category's embedding.
    """

    def __init__(
        self,
        size: int,
        one_hot_spans: Sequence[tuple[int, int]],
        bins: int,
        number_width: int,
        category_width: int,
    ) -> None:
        super().__init__(name="table", dtype="float32")
        is_number = np.ones(size, bool)
        is_one_hot = np.zeros(size, bool)
        self._embedded_spans = []
        for start, stop in one_hot_spans:
            is_number[start:stop] = False
            if stop - start > _MOST_ONE_HOT:
                self._embedded_spans.append((start, stop))
            else:
                is_one_hot[start:stop] = True
        self._number_places = np.flatnonzero(is_number)
        self._one_hot_places = np.flatnonzero(is_one_hot)
        count = len(self._number_places)
        self.numbers = NumberEmbedding(count, bins, number_width) if count else None
        # From zero, so that a value which training never saw adds no noise.
        self.categories = [
            AveragedWeight((stop - start, category_width), "zeros", name=f"category_{index}")
            for index, (start, stop) in enumerate(self._embedded_spans)
        ]

    def build(self, _shape: Any) -> None:
        """The weights are there from the start."""

    def adapt(self, features: np.ndarray) -> None:
        """Fit the scaling of numbers to training rows, given as the layer is called with them."""
        if self.numbers is not None:
            self.numbers.adapt(features[:, self._number_places])

    def call(self, features: Any, training: bool = False) -> Any:
        parts = [
            ops.matmul(features[:, start:stop], embeddings.read(training))
            for (start, stop), embeddings in zip(self._embedded_spans, self.categories, strict=True)
        ]
        if len(self._one_hot_places):
            parts.append(ops.take(features, self._one_hot_places, axis=1))
        if self.numbers is not None:
            parts.append(self.numbers(ops.take(features, self._number_places, axis=1), training=training))
        return ops.concatenate(parts, axis=1)


def _reciprocal(widths: np.ndarray) -> np.ndarray:
    """Invert the widths. An empty one gives 0, which switches off a constant column or an empty bin."""
    return np.divide(1, widths, out=np.zeros_like(widths), where=widths > 1e-30)
