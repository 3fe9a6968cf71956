"""The private parts of Keras's `fit` that scripts reuse, so that epochs and data mean what they do there.

`tests/compat/` and the comparisons with `fit` in `tests/workloads/script/` fail if their meaning changes.
Callers ask `missing_internals` first.
"""

import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from orchestrator.compat import features


def missing_internals(callbacks: Sequence[Any]) -> str | None:
    """Return what Keras or TensorFlow lacks for a call of `fit` to run in the engine, if anything."""
    obstacle = features.FIT_IN_ENGINE.obstacle()
    if any(isinstance(callback, keras.callbacks.TensorBoard) for callback in callbacks):
        return obstacle or features.TENSORBOARD_IN_ENGINE.obstacle()
    return obstacle


def pythonify_logs(logs: Any) -> dict[str, Any]:
    from keras.src.utils import python_utils

    return python_utils.pythonify_logs(logs)


def data_adapter(x: Any, y: Any, sample_weight: Any, **arguments: Any) -> Any:
    """Check the data as `fit` does, with its errors and warnings. `fit` itself takes the result as `x`."""
    from keras.src.trainers import data_adapters

    return data_adapters.get_data_adapter(x, y, sample_weight, **arguments)


def validation_adapter(x: Any, y: Any, sample_weight: Any, **arguments: Any) -> Any:
    """Return an adapter that reads nothing yet, as `fit` leaves this data alone until it first validates."""
    if isinstance(x, types.GeneratorType) and y is None and sample_weight is None:
        return _late_generator_adapter()(x)
    return data_adapter(x, y, sample_weight, **arguments)


@functools.cache
def _late_generator_adapter() -> type:
    from keras.src.trainers import data_adapters

    class LateGeneratorAdapter(data_adapters.GeneratorDataAdapter):
        """Takes its first batches when it is asked for its dataset, and not when it is made."""

        def __init__(self, generator: Iterator[Any]) -> None:
            self._unread: Iterator[Any] | None = generator

        def get_tf_dataset(self) -> Any:
            if self._unread is not None:
                super().__init__(self._unread)
                self._unread = None
            return super().get_tf_dataset()

    return LateGeneratorAdapter


def arrays_of(adapter: Any) -> Any:
    """Return the nest `(x, y, sample_weight)` with class weights applied, or None for other kinds of data."""
    from keras.src.trainers import data_adapters

    return adapter._inputs if isinstance(adapter, data_adapters.ArrayDataAdapter) else None


def dataset_of(adapter: Any) -> Any:
    from keras.src.trainers import data_adapters

    return adapter.get_tf_dataset() if isinstance(adapter, data_adapters.TFDatasetAdapter) else None


def is_made_in_python(adapter: Any) -> bool:
    from keras.src.trainers import data_adapters

    return isinstance(adapter, data_adapters.PyDatasetAdapter | data_adapters.GeneratorDataAdapter)


def as_fit_converts(array: Any) -> Any:
    """Give a DataFrame, a Series or a tensor the type and the shape that `fit` gives it."""
    from keras.src.trainers.data_adapters import array_slicing

    return array_slicing.convert_to_sliceable(array, target_backend="tensorflow")


def has_workers(adapter: Any) -> bool:
    return getattr(adapter, "enqueuer", None) is not None


def drop_workers(adapter: Any) -> None:
    if has_workers(adapter):
        adapter.enqueuer.stop()
        adapter.enqueuer = None


@contextlib.contextmanager
def without_workers(adapter: Any) -> Iterator[None]:
    """Read in this thread within the block, which must lie between epochs."""
    enqueuer = getattr(adapter, "enqueuer", None)
    adapter.enqueuer = None
    try:
        yield
    finally:
        adapter.enqueuer = enqueuer


class EpochReader:
    """Divides the passes that `open_pass()` gives into epochs, by `fit`'s own rules."""

    def __init__(
        self,
        adapter: Any,
        steps: int | None,
        steps_per_execution: int,
        open_pass: Callable[[], Iterator[Any]],
    ) -> None:
        from keras.src.trainers.epoch_iterator import EpochIterator

        # Whether the last epoch ended by asking for a batch in vain. `fit` has begun that batch's hooks.
        self.has_run_out = False
        self._epochs = EpochIterator(adapter, steps_per_epoch=steps, steps_per_execution=steps_per_execution)
        self._epochs._get_iterator = open_pass

    @property
    def steps_per_epoch(self) -> int | None:
        return self._epochs.num_batches

    def restart(self) -> None:
        self._epochs.reset()

    def epoch(self) -> Iterator[Any]:
        self.has_run_out = False
        with self._epochs.catch_stop_iteration():
            for first, last, items in self._epochs._enumerate_iterator():
                try:
                    item = next(items)
                except StopIteration:
                    self.has_run_out = True
                    raise
                yield item
                yield from itertools.islice(items, last - first)

    def close(self) -> None:
        self._epochs._current_iterator = None


def epoch_logs(model: keras.Model, last_logs: Any) -> dict[str, Any]:
    """Return the metrics' results, or the last step's logs if those are not the metrics."""
    return dict(model._get_metrics_result_or_logs(last_logs))


def validates_after(model: keras.Model, epoch: int, validation_freq: Any) -> bool:
    return bool(model._should_eval(epoch, validation_freq))


def restored_epoch(model: keras.Model) -> int | None:
    """Return the epoch that `BackupAndRestore` has told `fit` to start from, if it has."""
    return model._initial_epoch


def forget_restored_epoch(model: keras.Model) -> None:
    model._initial_epoch = None


def strategy_of(model: keras.Model) -> Any:
    """Return the distribution strategy that the model was made in, or None."""
    return getattr(model, "_distribute_strategy", None)


def build_under_strategy(model: keras.Model, batch: Any) -> None:
    """Create the variables of the model, its metrics and its optimizer, as `fit` does before it traces."""
    model._maybe_symbolic_build(data_batch=batch)


def is_made_by_keras(function: Any) -> bool:
    """Return whether a `train_function` or `test_function` does no more than run the model's step."""
    code = getattr(function, "__code__", None)
    trainers_file = inspect.getfile(keras.Model.make_train_function)
    return code is not None and code.co_filename == trainers_file and code.co_name == "function"


def traces_once_for_all_shapes() -> bool:
    """Return whether `fit` traces one step for all batches, as before Keras 3.16, and not one a shape.

    A `tf.random` operation then continues its numbers through an epoch's short last batch.
    """
    major, minor = keras.__version__.split(".")[:2]
    return (int(major), int(minor)) < (3, 16)


def end_batch(callbacks: keras.callbacks.CallbackList, batch: int, logs: Any) -> None:
    """Call the hooks at once. Keras may do so on another thread, which a checkpoint could not wait for."""
    callbacks._on_train_batch_end(batch, logs)


def split_off_validation(arrays: Any, fraction: float) -> tuple[Any, Any]:
    """Split as `fit` does, but slice NumPy's arrays without casting them to float32 first."""
    from keras.src.trainers.data_adapters import array_slicing

    leaves = [leaf for leaf in keras.tree.flatten(arrays) if leaf is not None]
    rows = 0
    if all(isinstance(leaf, np.ndarray) for leaf in leaves):
        rows = len(leaves[0])
    cut = int(rows * (1.0 - fraction))
    if not 0 < cut < rows:
        return array_slicing.train_validation_split(arrays, fraction)

    def part(span: slice) -> Any:
        return keras.tree.map_structure(lambda leaf: None if leaf is None else leaf[span], arrays)

    return part(slice(cut)), part(slice(cut, rows))


def is_profiling(tensorboard: keras.callbacks.TensorBoard) -> bool:
    return bool(getattr(tensorboard, "_should_trace", True))
