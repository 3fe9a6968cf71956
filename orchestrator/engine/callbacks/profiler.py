"""Find where the time goes: the diagnosis of every run, and a TensorFlow profiler trace on request."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from orchestrator.analysis.watch import RunDiagnoser
from orchestrator.data.batches import Block
from orchestrator.engine.callbacks.base import Callback
from orchestrator.engine.progress import Progress
from orchestrator.files import whole_folder
from orchestrator.terminal import note, warn


class SlowdownWatch(Callback):
    """Warns of what makes training slow, and keeps `diagnosis.json` in `folder`."""

    def __init__(self, watch: RunDiagnoser, folder: Path) -> None:
        self._watch = watch
        self._folder = folder

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        first_step = progress.step
        try:
            with self._watch:
                yield
        except BaseException:
            with contextlib.suppress(OSError):
                self._watch.save(self._folder)
            raise
        if progress.step > first_step:
            for finding in self._watch.save(self._folder):
                warn(finding.message)

    def after_steps(self, progress: Progress, block: Block) -> None:
        for finding in self._watch.early_findings(self._folder):
            warn(finding.message)


class Profiler(Callback):
    """Writes a trace of `steps` to `folder`."""

    def __init__(self, steps: range, folder: Path) -> None:
        self._steps = steps
        self._folder = folder
        self._tracing: contextlib.ExitStack | None = None

    def steps_until_due(self, step: int) -> int | None:
        return next((end - step for end in (self._steps.start, self._steps.stop) if end > step), None)

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        try:
            yield
        finally:
            self._close()

    def before_steps(self, progress: Progress) -> None:
        if progress.step not in self._steps:
            self._close()
        elif self._tracing is None:
            self._tracing = contextlib.ExitStack()
            unfinished = self._tracing.enter_context(whole_folder(self._folder))
            self._tracing.enter_context(tf.profiler.experimental.Profile(str(unfinished)))

    def _close(self) -> None:
        tracing = self._tracing
        self._tracing = None
        if tracing:
            tracing.close()
            note(f"Wrote a profiler trace. To see it: pip install xprof, then xprof --logdir {self._folder}")
