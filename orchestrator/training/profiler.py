"""A TensorFlow profiler trace of chosen steps."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from orchestrator.files import whole_folder
from orchestrator.terminal import note


class Profiler:
    def __init__(self, steps: Sequence[int] | None, folder: Path) -> None:
        self._steps, self._folder = range(*steps or (0,)), folder
        self._tracing: contextlib.ExitStack | None = None

    def before(self, step: int) -> None:
        if step not in self._steps:
            self.close()
        elif self._tracing is None:
            self._tracing = contextlib.ExitStack()
            unfinished = self._tracing.enter_context(whole_folder(self._folder))
            self._tracing.enter_context(tf.profiler.experimental.Profile(str(unfinished)))

    def close(self) -> None:
        tracing, self._tracing = self._tracing, None
        if tracing:
            tracing.close()
            note(f"Wrote a profiler trace. To see it: pip install xprof, then xprof --logdir {self._folder}")
