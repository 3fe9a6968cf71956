"""The three kinds of data that `fit` takes: arrays, a `tf.data.Dataset`, and batches made by Python code."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.compat import keras_fit
from orchestrator.engine.digests import array_digest, digest_of
from orchestrator.engine.python_state.changes import PythonState
from orchestrator.terminal import note
from orchestrator.workloads.script import pipelines
from orchestrator.workloads.script.seeds import undisturbed

_DIGESTED_BYTES = 32 << 10  # of each array of a streamed batch


class Unsupported(Exception):
    """The engine cannot take this call of `fit`. The message says why."""


class FitSource:
    """Gives passes over the data. An item of a pass stands for one batch, as a flat list of arrays."""

    adapter: Any  # Keras's own, which knows the length and calls a PyDataset's hooks
    structure: Any  # the nest of one batch, with a spec for each part
    is_cheap = False  # whether an item costs nothing until it is stacked
    draws_from_globals = False  # whether reading may use Python's or NumPy's global generators

    def find_structure(self) -> None:
        """Set `structure`, where that takes a look at the data."""

    def copy_shared(self, arrays: Sequence[np.ndarray]) -> None:
        """Copy the data that shares memory with these arrays. `fit` does not see later writes to it."""

    def open(self) -> Iterator[Any]:
        raise NotImplementedError

    def makers(self) -> list[Any]:
        """Return the Python objects and the variables that batches are made from as they are read."""
        return []

    def shape_of(self, item: Any) -> object:
        """Equal for items that can be stacked."""
        return [array.shape for array in item]

    def stack(self, items: Sequence[Any]) -> list[np.ndarray]:
        return [part[0][None] if len(part) == 1 else np.stack(part) for part in zip(*items, strict=True)]

    def digest(self, item: Any, earlier: int) -> int:
        for array in item:
            earlier = array_digest(array, earlier, _DIGESTED_BYTES)
        return earlier

    def fingerprint(self, first_item: Any) -> int:
        """Tells other data, as far as that can be done before training."""
        return digest_of([self.adapter.num_batches, self.digest(first_item or [], 0)])

    def packer(self) -> Callable[[Sequence[Any]], Any]:
        """From flat parts to a batch as the model's step takes it. This keeps no data alive."""
        structure = self.structure

        def pack(parts: Sequence[Any]) -> Any:
            remaining, specs = iter(parts), tf.nest.flatten(structure, expand_composites=True)
            flat = [None if spec is None else next(remaining) for spec in specs]
            return tf.nest.pack_sequence_as(structure, flat, expand_composites=True)

        return pack

    def state(self) -> dict[str, Any] | None:
        """What a resume needs to start the next pass without reading earlier ones, if it can."""
        return None

    def restore(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def skimming(self) -> contextlib.AbstractContextManager[Any]:
        """Within this, only the first item of each pass is read."""
        return contextlib.nullcontext()

    def close(self, is_read_to_its_end: bool) -> None:
        """Called when `fit` ends."""


def open_source(adapter: Any, shuffle: Any, shuffle_seed: Sequence[int]) -> FitSource:
    """Raises `Unsupported` for other kinds of data."""
    if (arrays := keras_fit.arrays_of(adapter)) is not None:
        return ArraySource(adapter, arrays, shuffle_seed if shuffle and shuffle != "batch" else None)
    if (dataset := keras_fit.dataset_of(adapter)) is not None:
        return DatasetSource(adapter, dataset)
    if keras_fit.is_made_in_python(adapter):
        return PythonSource(adapter)
    raise Unsupported("its data comes from another library's loader")


def open_validation_source(adapter: Any) -> FitSource:
    """Leave Python's batches unread for now, as `fit` does. They may be random, or made from the model."""
    if keras_fit.is_made_in_python(adapter):
        return PythonSource(adapter, is_late=True)
    return open_source(adapter, False, ())


class ArraySource(FitSource):
    """Gathers rows from the script's own arrays. An item is a range of its pass's order."""

    is_cheap = True

    def __init__(self, adapter: Any, arrays: Any, shuffle_seed: Sequence[int] | None) -> None:
        self.adapter, self._shuffle_seed, self._passes = adapter, shuffle_seed, itertools.count()
        self._last_order: tuple[int, np.ndarray | None] = -1, None  # with the number of its pass
        arrays = keras.tree.map_structure(_as_numpy, keras.tree.lists_to_tuples(arrays))
        self._arrays = [array for array in tf.nest.flatten(arrays) if array is not None]
        self.structure = tf.nest.map_structure(
            lambda array: None if array is None else tf.TensorSpec(None), arrays
        )

    def copy_shared(self, arrays: Sequence[np.ndarray]) -> None:
        for place, own in enumerate(self._arrays):
            if any(np.may_share_memory(own, other) for other in arrays):
                self._arrays[place] = np.array(own)

    def open(self) -> Iterator[Any]:
        yield from self._items(next(self._passes), 0)

    def items_at(self, number: int, most: int) -> list[Any]:
        """Up to `most` items of one shape, from batch `number` of all the passes on."""
        items = list(itertools.islice(self._items(*divmod(number, self.adapter.num_batches)), most))
        return [item for item in items if self.shape_of(item) == self.shape_of(items[0])]

    def _items(self, pass_number: int, first: int) -> Iterator[Any]:
        rows, size, (number, order) = len(self._arrays[0]), self.adapter.batch_size, self._last_order
        if self._shuffle_seed is not None and number != pass_number:
            order = np.random.RandomState([*self._shuffle_seed, pass_number]).permutation(rows)
            self._last_order = pass_number, order
        for start in range(first * size, rows, size):
            yield order, start, min(start + size, rows)

    def shape_of(self, item: Any) -> object:
        return item[2] - item[1]

    def stack(self, items: Sequence[Any]) -> list[np.ndarray]:
        order, span = items[0][0], slice(items[0][1], items[-1][2])
        gathered = (np.asarray(array[span if order is None else order[span]]) for array in self._arrays)
        return [_with_floatx(array).reshape(len(items), -1, *array.shape[1:]) for array in gathered]

    def row_numbers(self, items: Sequence[Any]) -> list[np.ndarray]:
        """In place of `stack`, for workers that read their own rows."""
        order, rows = items[0][0], np.arange(items[0][1], items[-1][2])
        return [(rows if order is None else order[rows]).reshape(len(items), -1)]

    def whole_arrays(self) -> list[np.ndarray]:
        return [_with_floatx(np.asarray(array)) for array in self._arrays]

    def digest(self, item: Any, earlier: int) -> int:
        return earlier

    def fingerprint(self, first_item: Any) -> int:
        return digest_of([self.adapter.batch_size, self._shuffle_seed is None, *self._arrays])


def _with_floatx(array: np.ndarray) -> np.ndarray:
    """`fit` casts all floats to it."""
    return array.astype(keras.config.floatx() if array.dtype.kind == "f" else array.dtype, copy=False)


def _as_numpy(array: Any) -> Any:
    if array is None or isinstance(array, np.ndarray):
        return array
    converted = keras_fit.as_fit_converts(array)
    if not isinstance(converted, np.ndarray | tf.Tensor):
        raise Unsupported("its arrays are sparse or ragged (a tf.data.Dataset of them is supported)")
    if hasattr(array, "iloc"):
        return np.array(converted)  # a view would show what a callback writes to the table
    return np.asarray(converted)


class DatasetSource(FitSource):
    def __init__(self, adapter: Any, dataset: Any) -> None:
        if not isinstance(dataset, tf.data.Dataset):
            raise Unsupported("its dataset is distributed")
        self.adapter, self._dataset, self._pipeline = adapter, dataset, pipelines.Pipeline.of(dataset)
        is_absent = lambda spec: isinstance(spec, type(tf.type_spec_from_value(None)))  # noqa: E731
        self.structure = tf.nest.map_structure(
            lambda spec: None if is_absent(spec) else spec, dataset.element_spec
        )
        kinds = tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec | None
        if not all(isinstance(spec, kinds) for spec in tf.nest.flatten(self.structure)):
            raise Unsupported("its dataset's elements are not tensors")
        self.draws_from_globals = self._pipeline.calls_python
        self._pipeline.settle()
        self._first_random_state = self._pipeline.random_state()

    def open(self) -> Iterator[Any]:
        # The iterator is made now and not at the first item: making one moves the dataset's shuffles on.
        return (
            [np.asarray(part) for part in tf.nest.flatten(batch, expand_composites=True) if part is not None]
            for batch in pipelines.iterate(self._dataset)
        )

    def makers(self) -> list[Any]:
        return self._pipeline.makers

    def state(self) -> dict[str, Any] | None:
        if self._pipeline.calls_python or not self._pipeline.shuffles_once_a_pass:
            return None
        return {"variables": [np.asarray(variable.numpy()) for variable in self._pipeline.variables]}

    def restore(self, state: dict[str, Any]) -> None:
        for variable, values in zip(self._pipeline.variables, state["variables"], strict=False):
            variable.assign(values)

    def close(self, is_read_to_its_end: bool) -> None:
        if not is_read_to_its_end:
            pipelines.abandon(self._first_random_state)
            self._pipeline.settle()


class PythonSource(FitSource):
    """A `PyDataset` or a generator. One that `is_late` has no `structure` until it is asked to find it."""

    draws_from_globals = True

    def __init__(self, adapter: Any, is_late: bool = False) -> None:
        self.adapter, self._dataset = adapter, getattr(adapter, "py_dataset", None)
        self.structure = None
        self._is_late = is_late
        if not is_late:
            self.find_structure()
        self._state = None if self._dataset is None else PythonState({"dataset": self._dataset})

    def find_structure(self) -> None:
        if self.structure is not None:
            return
        adapter = self.adapter
        specs = adapter.get_tf_dataset().element_spec  # as `fit` finds them, from the first two batches
        self.structure = tf.nest.map_structure(
            lambda spec: None if isinstance(spec, tf.OptionalSpec) else spec, specs
        )
        self._specs = [spec for spec in tf.nest.flatten(self.structure) if spec is not None]
        self._is_dense = all(isinstance(spec, tf.TensorSpec) for spec in self._specs)
        if not (self._is_dense or self._is_late):
            raise Unsupported("its batches are sparse or ragged (a tf.data.Dataset of them is supported)")
        if keras_fit.has_workers(adapter) and self._is_random():
            note(f"{type(self._dataset).__name__} is random, so one worker reads it, for an exact resume.")
            keras_fit.drop_workers(adapter)

    def open(self) -> Iterator[Any]:
        return self._dense_batches() if self._is_dense else self._composite_batches()

    def _composite_batches(self) -> Iterator[Any]:
        """Let Keras convert sparse or ragged batches, since it is too late to leave the call to it."""
        for batch in self.adapter.get_tf_dataset():
            parts = [part for part in tf.nest.flatten(batch) if tf.is_tensor(part)]
            yield [np.asarray(part) for part in tf.nest.flatten(parts, expand_composites=True)]

    def _dense_batches(self) -> Iterator[Any]:
        for batch in self.adapter.get_numpy_iterator():
            parts = [part for part in tf.nest.flatten(batch) if part is not None]
            # Copied, because the code may fill the same arrays again for its next batch.
            yield [
                np.array(part, object if spec.dtype == tf.string else spec.dtype.as_numpy_dtype)
                for part, spec in zip(parts, self._specs, strict=True)
            ]

    def makers(self) -> list[Any]:
        return [self.adapter]

    def state(self) -> dict[str, Any] | None:
        changes = self._state.changes() if self._state else None
        return None if changes is None or changes["lost"] else changes

    def restore(self, state: dict[str, Any]) -> None:
        assert self._state
        self._state.restore(state)

    def skimming(self) -> contextlib.AbstractContextManager[Any]:
        return keras_fit.without_workers(self.adapter)

    def close(self, is_read_to_its_end: bool) -> None:
        keras_fit.drop_workers(self.adapter)

    def _is_random(self) -> bool:
        def first_batch() -> int:
            return digest_of([np.asarray(part) for part in tf.nest.flatten(self.adapter.py_dataset[0])])

        with undisturbed():
            return first_batch() != first_batch()
