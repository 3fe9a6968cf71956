"""The Keras callbacks of one `fit`: which hooks they have, and their state, the files they write included."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from orchestrator.compat.keras import layers_of
from orchestrator.compat.keras_fit import is_profiling
from orchestrator.compat.keras_watching import saves_reported
from orchestrator.engine.python_state.changes import PythonState
from orchestrator.engine.python_state.object_graph import is_users_class
from orchestrator.workloads.script.fit.callback_settings import BEGUN, CallbackSettings
from orchestrator.workloads.script.fit.csv_logs import CsvLog
from orchestrator.workloads.script.fit.saved_files import SavedFiles

_TRAIN_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_TEST_BATCH_HOOKS = ("on_test_batch_begin", "on_test_batch_end")
_SAVERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore)


class KerasCallbacks:
    """`all` calls every callback as `fit` does, with `History` and the progress bar among them.

    Args:
        given: The script's own callbacks.
        ours: One that records the epochs. It has no state.
        data: The call's data, whose state is restored by others.
        written: Returns the files that the run has written while it trained.
        params: `verbose`, `epochs` and `steps`.
    """

    def __init__(
        self,
        model: keras.Model,
        given: Sequence[Any],
        ours: keras.callbacks.Callback,
        data: Sequence[Any] = (),
        written: Callable[[], list[Path]] = list,
        **params: Any,
    ) -> None:
        self._model = model
        self._skipped = [model, ours, *data]
        self.all = keras.callbacks.CallbackList(
            [*given, ours], add_history=True, add_progbar=params["verbose"] != 0, model=model, **params
        )
        self.progress_bars = keras.callbacks.CallbackList(list(filter(_is_bar, self.all.callbacks)))
        stateful = [each for each in self.all.callbacks if not _is_bar(each) and each is not ours]
        # Checkpoints know callbacks by their places, and stored ones count no BackupAndRestore.
        self._stateful = sorted(stateful, key=_is_backup)
        self._roots = {f"{type(each).__name__}#{place}": each for place, each in enumerate(self._stateful, 1)}
        self.find_batch_hooks()
        self.saves_the_model = any(isinstance(each, _SAVERS) for each in given)
        self.has_backup = any(map(_is_backup, given))
        self._logs: list[CsvLog] = []
        self._saved_files = SavedFiles(written)
        self._state: PythonState | None = None

    def find_batch_hooks(self) -> None:
        """Note the names of the callbacks that have batch hooks. One may be given a hook at any time."""
        self.with_train_batch_hooks = _with_hooks(self._stateful, _TRAIN_BATCH_HOOKS)
        self.with_test_batch_hooks = _with_hooks(self._stateful, _TEST_BATCH_HOOKS)

    def settings(self) -> CallbackSettings:
        return CallbackSettings(self._roots, self._skipped)

    def begun_settings(self) -> dict[str, int]:
        """Return digests of what the script's own callbacks hold once their begin hooks have run."""
        return {f"{path}{BEGUN}": digest for path, digest in self._own_settings.digests.items()}

    @functools.cached_property
    def _own_settings(self) -> CallbackSettings:
        """Collect the settings of the script's own callbacks. Do not ask before their begin hooks."""
        own = {name: each for name, each in self._roots.items() if _runs_users_hooks(each)}
        return CallbackSettings(own, self._skipped, has_begun=True)

    def noting_saves(self) -> contextlib.AbstractContextManager[Any]:
        return saves_reported(self._model, self._saved_files.note)

    @contextlib.contextmanager
    def watching(self, folder: Path) -> Iterator[None]:
        """Watch what changes, for the checkpoints. `folder` is for notes on the call's CSV logs."""
        self._state = PythonState(self._roots, self._skipped)
        others = {name: each for name, each in self._roots.items() if not _runs_users_hooks(each)}
        self._saved_files.use_texts(self._own_settings.texts | CallbackSettings(others, self._skipped).texts)
        loggers = filter(_is_local_csv_logger, self._stateful)
        self._logs = [CsvLog(each, folder / f"csv-{place}.jsonl") for place, each in enumerate(loggers)]
        with contextlib.ExitStack() as stack:
            for log in self._logs:
                stack.enter_context(log.guarded())
            yield

    def state(self) -> dict[str, Any]:
        assert self._state
        public = {name: value for name, value in vars(self._model).items() if not name.startswith("_")}
        return {
            "objects": self._state.changes(),
            "model": {name: value for name, value in public.items() if type(value) in (bool, int, float)},
            "trainable": [layer.trainable for layer in layers_of(self._model)],
            "logs": [np.frombuffer(log.content(), np.uint8) for log in self._logs],
            **self._saved_files.state(),
        }

    def restore(self, state: dict[str, Any]) -> list[str]:
        """Go back to a stored state, and return the names of what could not be restored."""
        assert self._state
        lost = self._state.restore(self._saved_files.with_present_paths(state["objects"], state))
        vars(self._model).update(state["model"])
        for layer, trainable in zip(layers_of(self._model), state["trainable"], strict=False):
            if layer.trainable != trainable:
                layer.trainable = trainable
        for log, content in zip(self._logs, state["logs"], strict=False):
            log.restore(content.tobytes())
        self._saved_files.restore(state, self._stateful)
        return lost


def _is_bar(callback: Any) -> bool:
    return type(callback) is keras.callbacks.ProgbarLogger


def _runs_users_hooks(callback: Any) -> bool:
    return is_users_class(type(callback)) or isinstance(callback, keras.callbacks.LambdaCallback)


def _is_backup(callback: Any) -> bool:
    return isinstance(callback, keras.callbacks.BackupAndRestore)


def _is_local_csv_logger(callback: Any) -> bool:
    return isinstance(callback, keras.callbacks.CSVLogger) and "://" not in callback.filename


def _with_hooks(callbacks: Sequence[Any], hooks: Sequence[str]) -> list[str]:
    """Return the names of the callbacks that have one of these hooks, and use it."""
    return [type(each).__name__ for each in callbacks if any(_is_used(each, hook) for hook in hooks)]


def _is_used(callback: Any, hook: str) -> bool:
    function = getattr(getattr(callback, hook, None), "__func__", None)
    if function is getattr(keras.callbacks.Callback, hook):
        return False
    if any(function is getattr(saver, hook) for saver in _SAVERS):
        return bool(callback.save_freq != "epoch")
    if function is getattr(keras.callbacks.TensorBoard, hook):
        return callback.update_freq != "epoch" or callback.write_steps_per_second or is_profiling(callback)
    return True
