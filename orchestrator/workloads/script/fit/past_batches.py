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
from orchestrator.engine.postmortem.course import NamedRow
from orchestrator.engine.postmortem.culprits import Cell
from orchestrator.workloads.script.fit.sources import ArraySource, FitSource

_MOST_BYTES, _MOST_BLOCKS = 32 << 20, 10_000
_SEARCHED_AT_ONCE = 1024
_ARGUMENTS = ("x", "y", "sample_weight")


class PastBatches:
    """Arrays are gathered again. Any other source has moved on, so its latest blocks are kept."""

    def __init__(self, source: FitSource, first_step: int) -> None:
        self._source, self._began_at = source, first_step
        self._arrays = source if isinstance(source, ArraySource) else None
        self._blocks: collections.deque[tuple[Block, int]] = collections.deque()
        self._bytes = 0

    @property
    def has_rows(self) -> bool:
        """Not so with ragged or sparse tensors, whose parts have other lengths."""
        if not all(
            isinstance(spec, tf.TensorSpec | None) for spec in tf.nest.flatten(self._source.structure)
        ):
            return False
        batches = self._blocks[-1][0].arrays.values() if self._blocks else ()
        lengths = {values.shape[1:2] for values in batches}
        return len(lengths) <= 1 and () not in lengths

    @property
    def first_step(self) -> int:
        return self._began_at if self._arrays else self._blocks[0][0].step

    def add(self, block: Block) -> None:
        if self._arrays:
            return
        size = sum(map(_size_of, block.arrays.values()))
        self._blocks.append((block, size))
        self._bytes += size
        # Two at least: a gradient that is not finite shows in the loss only one step later.
        while len(self._blocks) > 2 and (self._bytes > _MOST_BYTES or len(self._blocks) > _MOST_BLOCKS):
            self._bytes -= self._blocks.popleft()[1]

    def clear(self) -> None:
        self._blocks.clear()

    def take(self, step: int, most: int) -> Block | None:
        """Up to `most` steps from `step` on. None if that batch is gone, or has not been read."""
        if self._arrays and step >= self._began_at:
            items = self._arrays.items_at(step - self._began_at, most)
            parts = enumerate(self._arrays.stack(items))
            return Block(step, len(items), {f"{place:04}": array for place, array in parts})
        after = bisect.bisect_right(self._blocks, step, key=lambda kept: kept[0].step)
        block = self._blocks[after - 1][0] if after else None
        if block is None or step >= block.step + block.count:
            return None
        count = min(most, block.step + block.count - step)
        span = slice(step - block.step, step - block.step + count)
        return Block(step, count, {name: values[span] for name, values in block.arrays.items()})

    def name_rows(
        self, step: int, cells: Mapping[int, Sequence[Cell]], goes_on: Callable[[], bool]
    ) -> list[NamedRow]:
        block = self.take(step, 1)
        assert block
        batch = {name: values[0] for name, values in block.arrays.items()}
        names, named = self._array_names(list(batch)), []
        if self._arrays:
            drawn = self._arrays.row_numbers(self._arrays.items_at(step - self._began_at, 1))[0][0]
            indexes = {place: int(drawn[place]) for place in cells}
        else:
            indexes = self._indexes_in_slices(batch, list(cells), goes_on)
        for place in sorted(cells, key=lambda place: indexes.get(place, place)):
            row, key = (indexes[place], "index") if place in indexes else (place, "batch_row")
            text = (
                f"index {row} of the arrays"
                if place in indexes
                else f"row {row} of the batch of step {step + 1}"
            )
            values = {
                f"{names[cell.array]}[{', '.join(map(str, cell.at(row)))}]": shown
                for cell in cells[place]
                if (shown := _shown(batch[cell.array][cell.at(place)]))
            }
            named.append(NamedRow(text, {"file": None, "line": None, key: row}, values))
        return named

    def _indexes_in_slices(
        self, batch: Batch, places: list[int], goes_on: Callable[[], bool]
    ) -> dict[int, int]:
        """Where a dataset gives the rows of one `from_tensor_slices` unchanged."""
        dataset, found = keras_fit.dataset_of(self._source.adapter), dict[int, int]()
        stages = dataset_stages(dataset) if dataset is not None else []
        roots = [stage for stage in stages if len(dataset_stages(stage)) == 1]
        if len(roots) != 1 or not is_of_tensor_slices(roots[0]):
            return found
        for number, slices in enumerate(roots[0].batch(_SEARCHED_AT_ONCE)):
            parts = [np.asarray(part) for part in tf.nest.flatten(slices)]
            if [part.shape[1:] for part in parts] != [values.shape[1:] for values in batch.values()]:
                break
            for place in set(places) - found.keys():
                same = [
                    _equal_rows(part, own[place]) for part, own in zip(parts, batch.values(), strict=True)
                ]
                for at in np.flatnonzero(np.all(same, axis=0))[:1]:
                    found[place] = number * _SEARCHED_AT_ONCE + int(at)
            if len(found) == len(places) or not goes_on():
                break
        return found

    def _array_names(self, keys: list[str]) -> dict[str, str]:
        """As the script would write them, such as `x['age']`."""
        arguments = zip(
            _ARGUMENTS, keras.utils.unpack_x_y_sample_weight(self._source.packer()(keys)), strict=True
        )
        return {
            key: name + "".join(f"[{part!r}]" for part in path)
            for name, nest in arguments
            for path, key in keras.tree.flatten_with_path(nest)
        }


def _equal_rows(rows: np.ndarray, row: np.ndarray) -> np.ndarray:
    same = rows == row
    if rows.dtype.kind == "f":
        same |= np.isnan(rows) & np.isnan(row)
    return np.asarray(same.reshape(len(rows), -1).all(axis=1))


def _size_of(values: np.ndarray) -> int:
    """Texts are objects, and the first stands for all."""
    first = values.flat[0] if values.dtype == object and values.size else ""
    return values.nbytes + values.size * len(first)


def _shown(value: np.ndarray) -> str:
    """One number. Of an image or the like, only a value that is not finite says anything."""
    numbers = np.ravel(value)
    if numbers.dtype.kind not in "fiu":
        return ""
    told = numbers if numbers.size == 1 else numbers[~np.isfinite(numbers)]
    return f"{told[0]:g}" + " in places" * (numbers.size > 1) if told.size else ""
