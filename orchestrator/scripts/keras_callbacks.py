"""The Keras callbacks of one `fit`: which hooks they have, and their state, the files they write included."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np

from orchestrator.compat.keras import layers_of
from orchestrator.compat.keras_fit import is_default, is_profiling
from orchestrator.files import write_atomically
from orchestrator.scripts.python_state import PythonState

_TRAIN_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_TEST_BATCH_HOOKS = ("on_test_batch_begin", "on_test_batch_end")


class KerasCallbacks:
    """`all` calls every callback as `fit` does, with `History` and the progress bar among them.

    Args:
        given: The script's own callbacks.
        ours: One that records the epochs. It has no state.
        params: `verbose`, `epochs` and `steps`.
    """

    def __init__(
        self, model: keras.Model, given: Sequence[Any], ours: keras.callbacks.Callback, **params: Any
    ) -> None:
        self._model, self._ours = model, ours
        self.all = keras.callbacks.CallbackList([*given, ours], True, params["verbose"] != 0, model, **params)
        is_bar = lambda each: type(each) is keras.callbacks.ProgbarLogger  # noqa: E731
        self.progress_bars = keras.callbacks.CallbackList(list(filter(is_bar, self.all.callbacks)))
        self._stateful = [each for each in self.all.callbacks if not is_bar(each) and each is not ours]
        self.with_train_batch_hooks = _with_hooks(self._stateful, _TRAIN_BATCH_HOOKS)
        self.with_test_batch_hooks = _with_hooks(self._stateful, _TEST_BATCH_HOOKS)
        self._loggers = [
            each
            for each in given
            if isinstance(each, keras.callbacks.CSVLogger) and "://" not in each.filename
        ]
        self._saved_models: dict[str, str] = {}  # each callback's last file of each way of saving
        self._state: PythonState | None = None

    @property
    def appends_to_a_log(self) -> bool:
        return any(logger.append for logger in self._loggers)

    def watch(self, skipped: Sequence[Any]) -> None:
        """Checkpoints hold what changes from here on. `skipped` objects are restored by others."""
        roots = {f"{type(each).__name__}#{place + 1}": each for place, each in enumerate(self._stateful)}
        self._state = PythonState(roots, [self._model, self._ours, *skipped])

    @contextlib.contextmanager
    def noting_saves(self) -> Iterator[None]:
        """A later `fit` may write over a file that the script reads after this one, as folds do."""

        def noting(method: str) -> Any:
            save = getattr(type(self._model), method)

            def save_and_note(model: keras.Model, filepath: Any, *arguments: Any, **named: Any) -> Any:
                if model is self._model and isinstance(filepath, str | os.PathLike):
                    path = os.fspath(filepath)
                    self._saved_models[f"{method} {self._writer_of(path)}"] = path
                return save(model, filepath, *arguments, **named)

            return mock.patch.object(type(self._model), method, save_and_note)

        with noting("save"), noting("save_weights"):
            yield

    def state(self) -> dict[str, Any]:
        assert self._state
        own = vars(self._model).items()
        return {
            "objects": self._state.changes(),
            "model": {
                name: value for name, value in own if name[0] != "_" and type(value) in (bool, int, float)
            },
            "trainable": [layer.trainable for layer in layers_of(self._model)],
            "logs": [_content(logger.filename) for logger in self._loggers],
            "saved": {
                key: [path, self._writer_of(path), _content(path)]
                for key, path in self._saved_models.items()
                if os.path.isfile(path)
            },
        }

    def restore(self, state: dict[str, Any]) -> list[str]:
        """Returns the names of what could not be restored."""
        assert self._state
        lost = self._state.restore(state["objects"])
        vars(self._model).update(state["model"])
        for layer, trainable in zip(layers_of(self._model), state["trainable"], strict=False):
            if layer.trainable != trainable:
                layer.trainable = trainable
        for logger, content in zip(self._loggers, state["logs"], strict=False):
            if logger.keys is not None:
                logger.on_epoch_end(0, {})  # makes its writer, which would else repeat the header
            logger.csv_file.seek(0)
            logger.csv_file.truncate()
            logger.csv_file.buffer.write(content.tobytes())
            logger.csv_file.flush()
        for key, (path, writer, content) in state["saved"].items():
            # A temporary folder has another name each time that the script starts.
            path = path if writer is None else os.fspath(self._stateful[writer].filepath)
            self._saved_models[key] = path
            if not (os.path.isfile(path) and np.array_equal(_content(path), content)):
                write_atomically(Path(path), content.tobytes())
        return lost

    def _writer_of(self, path: str) -> int | None:
        paths = [str(getattr(each, "filepath", None)) for each in self._stateful]
        return paths.index(path) if path in paths else None


def _with_hooks(callbacks: Sequence[Any], hooks: Sequence[str]) -> list[str]:
    """The names of the callbacks that have one of these hooks, and use it."""
    return [
        type(callback).__name__
        for callback in callbacks
        if any(_is_used(callback, hook) for hook in hooks if not is_default(getattr(callback, hook)))
    ]


def _is_used(callback: Any, hook: str) -> bool:
    function = getattr(getattr(callback, hook), "__func__", None)
    if function is getattr(keras.callbacks.ModelCheckpoint, hook):
        return bool(callback.save_freq != "epoch")
    if function is getattr(keras.callbacks.TensorBoard, hook):
        return callback.update_freq != "epoch" or callback.write_steps_per_second or is_profiling(callback)
    return True


def _content(path: str) -> np.ndarray:
    return np.fromfile(path, np.uint8)
