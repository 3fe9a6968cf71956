"""The batches that a call of `fit` has trained on, for a replay, and the names of their rows."""

import bisect
import collections
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from orchestrator.compat import keras_fit
from orchestrator.compat.tensorflow import dataset_stages
from orchestrator.compat.tf_data import is_of_tensor_slices
from orchestrator.data.batches import Block
from orchestrator.data.fields import Batch
from orchestrator.engine.postmortem.culprits import Cell
from orchestrator.engine.postmortem.replay_source import NamedRow, first_batch
from orchestrator.engine.steps.keras_step import named_by_place
from orchestrator.workloads.script.fit.sources import ArraySource, FitSource

_MOST_BYTES = 32 << 20
_MOST_BLOCKS = 10_000
_SEARCHED_AT_ONCE = 1024
_ARGUMENTS = ("x", "y", "sample_weight")


class PastBatches:
    """Arrays are gathered again. Any other source has moved on, so its latest blocks are kept."""

    def __init__(self, source: FitSource, first_step: int) -> None:
        self._source = source
        self._began_at = first_step
        self._arrays = source if isinstance(source, ArraySource) else None
        self._blocks: collections.deque[Block] = collections.deque()
        self._bytes = 0

    @property
    def has_rows(self) -> bool:
        """Return False for ragged or sparse tensors, whose parts have other lengths."""
        specs = tf.nest.flatten(self._source.structure)
        if not all(isinstance(spec, tf.TensorSpec | None) for spec in specs):
            return False
        if not self._blocks:
            return True
        lengths = {values.shape[1:2] for values in self._blocks[-1].arrays.values()}
        return len(lengths) <= 1 and () not in lengths

    @property
    def first_step(self) -> int:
        if self._arrays:
            return self._began_at
        return self._blocks[0].step

    def add(self, block: Block) -> None:
        if self._arrays:
            return
        self._blocks.append(block)
        self._bytes += _size_of(block)
        # Two at least: a gradient that is not finite shows in the loss only one step later.
        while len(self._blocks) > 2 and (self._bytes > _MOST_BYTES or len(self._blocks) > _MOST_BLOCKS):
            self._bytes -= _size_of(self._blocks.popleft())

    def clear(self) -> None:
        self._blocks.clear()

    def take(self, step: int, most: int) -> Block | None:
        """Return up to `most` steps from `step` on, or None if that batch is gone or has not been read."""
        if self._arrays and step >= self._began_at:
            items = self._arrays.items_at(step - self._began_at, most)
            return Block(step, len(items), named_by_place(self._arrays.stack(items)))
        after = bisect.bisect_right(self._blocks, step, key=lambda kept: kept.step)
        if not after:
            return None
        block = self._blocks[after - 1]
        start = step - block.step
        end = min(start + most, block.count)
        if start >= end:
            return None
        return Block(step, end - start, {name: values[start:end] for name, values in block.arrays.items()})

    def batch(self, step: int) -> Batch | None:
        if block := self.take(step, 1):
            return first_batch(block)
        return None

    def name_rows(
        self, step: int, cells: Mapping[int, Sequence[Cell]], goes_on: Callable[[], bool]
    ) -> list[NamedRow]:
        batch = self.batch(step)
        assert batch
        names = self._array_names(list(batch))
        if self._arrays:
            drawn = self._arrays.row_numbers(self._arrays.items_at(step - self._began_at, 1))[0][0]
            indexes = {place: int(drawn[place]) for place in cells}
        else:
            indexes = self._indexes_in_slices(batch, list(cells), goes_on)
        named = []
        for place in sorted(cells, key=lambda place: indexes.get(place, place)):
            row = indexes.get(place, place)
            if place in indexes:
                key = "index"
                text = f"index {row} of the arrays"
            else:
                key = "batch_row"
                text = f"row {row} of the batch of step {step + 1}"
            values = {}
            for cell in cells[place]:
                if shown := _shown(batch[cell.array][cell.at(place)]):
                    subscript = ", ".join(map(str, cell.at(row)))
                    values[f"{names[cell.array]}[{subscript}]"] = shown
            named.append(NamedRow(text, {"file": None, "line": None, key: row}, values))
        return named

    def _indexes_in_slices(
        self, batch: Batch, places: list[int], goes_on: Callable[[], bool]
    ) -> dict[int, int]:
        """Return the rows' indexes, where a dataset gives those of one `from_tensor_slices` unchanged."""
        dataset = keras_fit.dataset_of(self._source.adapter)
        if dataset is None:
            return {}
        roots = [stage for stage in dataset_stages(dataset) if len(dataset_stages(stage)) == 1]
        if len(roots) != 1 or not is_of_tensor_slices(roots[0]):
            return {}
        found: dict[int, int] = {}
        for number, slices in enumerate(roots[0].batch(_SEARCHED_AT_ONCE)):
            parts = [np.asarray(part) for part in tf.nest.flatten(slices)]
            if [part.shape[1:] for part in parts] != [values.shape[1:] for values in batch.values()]:
                break
            for place in set(places) - found.keys():
                pairs = zip(parts, batch.values(), strict=True)
                is_same = np.all([_equal_rows(part, own[place]) for part, own in pairs], axis=0)
                if is_same.any():
                    found[place] = number * _SEARCHED_AT_ONCE + int(is_same.argmax())
            if len(found) == len(places) or not goes_on():
                break
        return found

    def _array_names(self, keys: list[str]) -> dict[str, str]:
        """Return the arrays' names as the script would write them, such as `x['age']`."""
        nests = keras.utils.unpack_x_y_sample_weight(self._source.pack(keys))
        return {
            key: name + "".join(f"[{part!r}]" for part in path)
            for name, nest in zip(_ARGUMENTS, nests, strict=True)
            for path, key in keras.tree.flatten_with_path(nest)
        }


def _equal_rows(rows: np.ndarray, row: np.ndarray) -> np.ndarray:
    same = rows == row
    if rows.dtype.kind == "f":
        same |= np.isnan(rows) & np.isnan(row)
    return np.asarray(same.reshape(len(rows), -1).all(axis=1))


def _size_of(block: Block) -> int:
    size = 0
    for values in block.arrays.values():
        size += values.nbytes
        if values.dtype == object and values.size:
            size += values.size * len(values.flat[0])  # the first text stands for all
    return size


def _shown(value: np.ndarray) -> str:
    """Return a number as text. Of an image or the like, only a value that is not finite says anything."""
    numbers = np.ravel(value)
    if numbers.dtype.kind not in "fiu":
        return ""
    if numbers.size == 1:
        return f"{numbers[0]:g}"
    not_finite = numbers[~np.isfinite(numbers)]
    if not_finite.size:
        return f"{not_finite[0]:g} in places"
    return ""
