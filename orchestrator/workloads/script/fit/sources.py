"""The three kinds of data that `fit` takes: arrays, a `tf.data.Dataset`, and batches made by Python code."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.compat import keras_fit
from orchestrator.compat.tensorflow import dataset_functions, dataset_stages
from orchestrator.engine.compiled_loop import tensors_in, with_tensors
from orchestrator.engine.digests import array_digest, digest_of
from orchestrator.engine.python_state.changes import PythonState
from orchestrator.terminal import note
from orchestrator.workloads.script import pipelines
from orchestrator.workloads.script.seeds import undisturbed

_DIGESTED_BYTES = 32 << 10  # of each array of a streamed batch
_FILE_READERS = ("TFRecordDataset", "TextLineDataset", "FixedLengthRecordDataset")


class Unsupported(Exception):
    """The engine cannot take this call of `fit`. The message says why."""


class FitSource:
    """Gives passes over the data. An item of a pass stands for one batch, as a flat list of arrays."""

    adapter: Any  # Keras's own, which knows the length and calls a PyDataset's hooks
    structure: Any  # the nest of one batch, with a spec for each part
    is_cheap = False  # whether an item costs nothing until it is stacked
    draws_from_globals = False  # whether reading may use Python's or NumPy's global generators
    is_distributed = False  # whether replicas share each batch
    known_size: int | None = None  # of a batch, where that and not each batch's rows sets a replica's

    def find_structure(self) -> None:
        """Set `structure`, where that takes a look at the data."""

    def distribute(self, replicas: int) -> None:
        """Give the batches that `fit` would divide among a strategy's replicas. This may be `Unsupported`."""
        self.is_distributed = True

    def declared_shapes(self, batch: Sequence[np.ndarray]) -> tuple:
        """Return the shapes that `fit`'s dataset declares for such a batch, with None where they vary."""
        parts = zip(tensors_in(self.structure), batch, strict=True)
        return tuple(tuple(spec.shape.with_rank(part.ndim)) for spec, part in parts)

    def copy_shared(self, arrays: Sequence[np.ndarray]) -> None:
        """Copy the data that shares memory with these arrays. `fit` does not see later writes to it."""

    def open(self) -> Iterator[Any]:
        raise NotImplementedError

    def makers(self) -> list[Any]:
        """Return the Python objects and the variables that batches are made from as they are read."""
        return []

    def shape_of(self, item: Any) -> object:
        """Return what is equal for items that can be stacked."""
        return [array.shape for array in item]

    def stack(self, items: Sequence[Any]) -> list[np.ndarray]:
        if len(items) == 1:
            return [part[None] for part in items[0]]
        return [np.stack(parts) for parts in zip(*items, strict=True)]

    def digest(self, item: Any, earlier: int) -> int:
        for array in item:
            earlier = array_digest(array, earlier, _DIGESTED_BYTES)
        return earlier

    def fingerprint(self, first_item: Any) -> int:
        """Return a digest that tells other data, as far as that can be done before training."""
        return digest_of([self.adapter.num_batches, self.digest(first_item or [], 0)])

    def pack(self, parts: Sequence[Any]) -> Any:
        """Return flat parts as the batch that the model's step takes."""
        return with_tensors(self.structure, parts)

    def state(self) -> dict[str, Any] | None:
        """Return what a resume needs to start the next pass without reading earlier ones, if it can."""
        return None

    def restore(self, state: dict[str, Any]) -> None:
        raise NotImplementedError

    def skimming(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which only the first item of each pass is read."""
        return contextlib.nullcontext()

    def close(self, is_read_to_its_end: bool) -> None:
        """Let go of the data when `fit` ends."""


def open_source(adapter: Any, shuffle: Any, shuffle_seed: Sequence[int]) -> FitSource:
    """Return the source for Keras's adapter. Raises `Unsupported` for other kinds of data."""
    if (arrays := keras_fit.arrays_of(adapter)) is not None:
        if shuffle and shuffle != "batch":
            return ArraySource(adapter, arrays, shuffle_seed)
        return ArraySource(adapter, arrays, None)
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
        self.adapter = adapter
        self._shuffle_seed = shuffle_seed
        self._passes = itertools.count()
        self._last_order: tuple[int, np.ndarray | None] = -1, None  # with the number of its pass
        arrays = keras.tree.map_structure(_as_numpy, keras.tree.lists_to_tuples(arrays))
        self._arrays = tensors_in(arrays)
        self.structure = with_tensors(arrays, itertools.repeat(tf.TensorSpec(None)))

    def declared_shapes(self, batch: Sequence[np.ndarray]) -> tuple:
        rows = self.adapter.batch_size
        if len(self._arrays[0]) % rows:
            rows = None  # the last batch is short
        return tuple((rows, *part.shape[1:]) for part in batch)

    def copy_shared(self, arrays: Sequence[np.ndarray]) -> None:
        for place, own in enumerate(self._arrays):
            if any(np.may_share_memory(own, other) for other in arrays):
                self._arrays[place] = np.array(own)

    def open(self) -> Iterator[Any]:
        yield from self._items(next(self._passes), 0)

    def items_at(self, number: int, most: int) -> list[Any]:
        """Return up to `most` items of one shape, from batch `number` of all the passes on."""
        items = list(itertools.islice(self._items(*divmod(number, self.adapter.num_batches)), most))
        return [item for item in items if self.shape_of(item) == self.shape_of(items[0])]

    def _items(self, pass_number: int, first: int) -> Iterator[Any]:
        rows = len(self._arrays[0])
        size = self.adapter.batch_size
        number, order = self._last_order
        if self._shuffle_seed is not None and number != pass_number:
            order = np.random.RandomState([*self._shuffle_seed, pass_number]).permutation(rows)
            self._last_order = pass_number, order
        for start in range(first * size, rows, size):
            yield order, start, min(start + size, rows)

    def shape_of(self, item: Any) -> object:
        return item[2] - item[1]

    def stack(self, items: Sequence[Any]) -> list[np.ndarray]:
        order, start, _ = items[0]
        rows = slice(start, items[-1][2])
        if order is not None:
            rows = order[rows]
        gathered = (np.asarray(array[rows]) for array in self._arrays)
        return [_with_floatx(array).reshape(len(items), -1, *array.shape[1:]) for array in gathered]

    def row_numbers(self, items: Sequence[Any]) -> list[np.ndarray]:
        """Stand in for `stack`, where workers read their own rows."""
        order, start, _ = items[0]
        rows = np.arange(start, items[-1][2])
        if order is not None:
            rows = order[rows]
        return [rows.reshape(len(items), -1)]

    def whole_arrays(self) -> list[np.ndarray]:
        return [_with_floatx(np.asarray(array)) for array in self._arrays]

    def digest(self, item: Any, earlier: int) -> int:
        return earlier

    def fingerprint(self, first_item: Any) -> int:
        return digest_of([self.adapter.batch_size, self._shuffle_seed is None, *self._arrays])


def _with_floatx(array: np.ndarray) -> np.ndarray:
    """Cast floats as `fit` does."""
    if array.dtype.kind == "f":
        return array.astype(keras.config.floatx(), copy=False)
    return array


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
        self.adapter = adapter
        self._dataset = dataset
        self._pipeline = pipelines.Pipeline.of(dataset)
        self.structure = _without(dataset.element_spec, type(tf.type_spec_from_value(None)))
        kinds = tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec | None
        if not all(isinstance(spec, kinds) for spec in tf.nest.flatten(self.structure)):
            raise Unsupported("its dataset's elements are not tensors")
        self.draws_from_globals = self._pipeline.calls_python
        self._pipeline.settle()
        self._first_random_state = self._pipeline.random_state()

    def distribute(self, replicas: int) -> None:
        super().distribute(replicas)
        if not _is_dense(self.structure):
            raise Unsupported("its replicas would share sparse or ragged batches")
        if replicas == 1 or not _keeps_replica_sizes(self._dataset):
            return
        size = int(tf.raw_ops.ComputeBatchSize(input_dataset=tf.data.experimental.to_variant(self._dataset)))
        if size > 0:
            self.known_size = size
            self._dataset = self._dataset.rebatch(size)  # a short batch is filled from the one after it

    def open(self) -> Iterator[Any]:
        # The iterator is made now and not at the first item: making one moves the dataset's shuffles on.
        return (list(map(np.asarray, tensors_in(batch))) for batch in pipelines.iterate(self._dataset))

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
        self.adapter = adapter
        self._dataset = getattr(adapter, "py_dataset", None)
        self.structure = None
        self._is_late = is_late
        if not is_late:
            self.find_structure()
        self._state = None
        if self._dataset is not None:
            self._state = PythonState({"dataset": self._dataset})

    def find_structure(self) -> None:
        if self.structure is not None:
            return
        adapter = self.adapter
        specs = adapter.get_tf_dataset().element_spec  # as `fit` finds them, from the first two batches
        self.structure = _without(specs, tf.OptionalSpec)
        if not (_is_dense(self.structure) or self._is_late):
            raise Unsupported("its batches are sparse or ragged (a tf.data.Dataset of them is supported)")
        if keras_fit.has_workers(adapter) and self._is_random():
            note(f"{type(self._dataset).__name__} is random, so one worker reads it, for an exact resume.")
            keras_fit.drop_workers(adapter)

    def open(self) -> Iterator[Any]:
        if _is_dense(self.structure):
            return self._dense_batches()
        return self._composite_batches()

    def _composite_batches(self) -> Iterator[Any]:
        """Let Keras convert sparse or ragged batches, since it is too late to leave the call to it."""
        for batch in self.adapter.get_tf_dataset():
            parts = [part for part in tf.nest.flatten(batch) if tf.is_tensor(part)]
            yield [np.asarray(part) for part in tf.nest.flatten(parts, expand_composites=True)]

    def _dense_batches(self) -> Iterator[Any]:
        types = [spec.dtype.as_numpy_dtype for spec in tensors_in(self.structure)]  # text is `object`
        for batch in self.adapter.get_numpy_iterator():
            parts = [part for part in tf.nest.flatten(batch) if part is not None]
            # Copied, because the code may fill the same arrays again for its next batch.
            yield [np.array(part, dtype) for part, dtype in zip(parts, types, strict=True)]

    def makers(self) -> list[Any]:
        return [self.adapter]

    def state(self) -> dict[str, Any] | None:
        if self._state and not (changes := self._state.changes())["lost"]:
            return changes
        return None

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


def _keeps_replica_sizes(dataset: tf.data.Dataset) -> bool:
    """Return whether TensorFlow would divide a short batch as it does a full one, and not evenly.

    It does so unless it shards the dataset by its elements, which is its choice where no files are read.
    """
    policy = dataset.options().experimental_distribute.auto_shard_policy
    if policy.name != "AUTO":
        return policy.name in ("OFF", "FILE")
    names = []
    for stage in dataset_stages(dataset):
        names.append(type(stage).__name__)
        for function in dataset_functions(stage):
            names += [operation.type for operation in function.graph.get_operations()]
    return any(reader in name for name in names for reader in _FILE_READERS)


def _without(specs: Any, absent: type) -> Any:
    """Return the nest with None for each spec of the type that stands for a missing part."""
    return tf.nest.map_structure(lambda spec: None if isinstance(spec, absent) else spec, specs)


def _is_dense(structure: Any) -> bool:
    return all(isinstance(spec, tf.TensorSpec | None) for spec in tf.nest.flatten(structure))
