"""What one script's run keeps from one call of `fit` to the next, and what the script logs itself."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from orchestrator.engine.callbacks.pruning import Pruner
from orchestrator.engine.progress import Progress
from orchestrator.errors import UserError
from orchestrator.runs.open_run import OpenRun
from orchestrator.runtime.devices.device import Device
from orchestrator.store.tracking import tags
from orchestrator.terminal import note
from orchestrator.workloads.script.device import ScriptDevice
from orchestrator.workloads.script.failed_writes import FailedWrites
from orchestrator.workloads.script.file_watch import FileWatch
from orchestrator.workloads.script.scores import ScriptScores
from orchestrator.workloads.script.seeds import Seeds

_active: list["ScriptRun"] = []


class EndedEarly(BaseException):
    """Ends a script that is pruned or out of time. No `except Exception` of the script's catches it."""


class NotTheSameRun(BaseException):
    """The run that is being continued had other files, data, callbacks or another model."""

    resume_command = ""  # continues that run regardless


@dataclass(frozen=True)
class Trained:
    """A model that `fit` was called on, with its first batch of inputs where the engine saw that."""

    model: Any
    inputs: Any = None


class ScriptRun:
    """A script's run counts its steps over all its calls of `fit`.

    Args:
        prune: Is told of each score, in a sweep.
        must_continue: Whether to go on with a warning, rather than start anew, when data or model differ.
        is_seeded: Whether the code before each `fit` repeats its random numbers, as it does under `run`.

    Attributes:
        trained_since: The step at which the script turned to its present model.
        lost_at: The step since which that model's loss has not been finite.
        changing_values: The paths of the callbacks' values that a call of `fit` has changed. They are state,
            and may hold a duration, so later calls do not compare them as settings.
        has_retrained: Whether this start has trained a call again that an earlier start had trained.
        has_read_again: Whether data was read past its first batches, and then turned out to differ.
        stopped_by: Why the run ends before its script has trained all: None, "pruning" or "time".
    """

    def __init__(
        self, run: OpenRun, prune: Pruner | None = None, must_continue: bool = False, is_seeded: bool = True
    ) -> None:
        self.run = run
        self.seeds = Seeds(run.config.seed)
        self.must_continue = must_continue
        self.is_seeded = is_seeded
        self.fits = self.step = self.examples = 0
        with run.checking() if run.config.trainer.monitor else contextlib.nullcontext():
            self.scores = ScriptScores(run, prune)
        self.failed_writes = FailedWrites(run)
        self.device = ScriptDevice(run.device, run.config.device, self._record_device)
        self.before_results: Callable[[], None] = lambda: None  # called by each `fit` and `log`
        self.trained: Trained | None = None
        self.trained_since = 0
        self.lost_at: int | None = None
        self.changing_values: set[str] = set()
        self.has_retrained = False
        self.has_read_again = False
        self.stopped_by: str | None = None
        self.is_in_fit = self.has_noted_continuation = self.has_recorded_numerics = False
        self._is_ranked = prune is not None
        self._process = os.getpid()
        self._logged_at: dict[str, int] = {}
        self._points: dict[str, dict[int, float]] = {}  # of its own curves, in a continued run
        self._restored_seconds: dict[str, float] = {}
        self._said: set[str] = set()
        self._inexact = ""

    @functools.cached_property
    def files(self) -> FileWatch:
        """The watch is made at its first use, once a trial has entered its working folder."""
        return FileWatch(self.run.recorder.files, self.run.store.home)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        _active.append(self)
        try:
            yield
        finally:
            _active.pop()

    def begin_fit(self, model: Any) -> None:
        self.before_results()
        self.fits += 1
        self.files.is_training = True
        if self.run.cadence.stop.forget_interrupt():
            self.not_exact("the script caught a Ctrl-C and went on")
        if self.trained and self.trained.model is not model:
            self.scores.forget_best()  # the run's score is that of its last model
            self.lost_at = None
            self.trained_since = self.step
            if self._is_ranked and not self.run.config.search.metric:
                self.say_once(
                    "warning: this script trains several models, and the sweep ranks by the last.\n"
                    "To rank by their mean, call orchestrator.log(mean_loss=...) and set search.metric."
                )
        self.trained = Trained(model)

    def log_epoch(self, scores: Mapping[str, float]) -> None:
        """Record the numbers of an epoch that has just ended."""
        self.run.recorder.log_metrics(self.step, scores)
        if math.isfinite(scores.get("train/loss", 0)):
            self.lost_at = None
        else:
            self.lost_at = self.lost_at or self.step
            self.say_once(
                f"warning: the loss is not finite in call {self.fits} of fit. It goes on, as in Keras."
            )
        self._judge(self.step, scores, is_epoch=True)
        if doubt := self.scores.doubt(scores):
            self.say_once(doubt)

    def log(self, values: Mapping[str, float]) -> None:
        """Record at the optimizer's step, or past a name's last point, as MLflow keeps one value a step."""
        self.before_results()
        step = max(self.step, *(self._logged_at.get(name, -1) + 1 for name in values))
        self._logged_at |= dict.fromkeys(values, step)
        self.run.recorder.log_metrics(step, values)
        for name, value in values.items():
            self._log_correction(name, value, step)
        self._judge(step, values, is_epoch=False)

    def _log_correction(self, name: str, value: float, step: int) -> None:
        """Add the value to the end of its curve if an earlier start has logged another one at `step`.

        MLflow keeps the first value of a step, which would hide the result of a script that was mended.
        """
        earlier = self.run.earlier
        if not earlier or name not in earlier.metrics:
            return
        if name not in self._points:
            curve = self.run.store.curves([earlier], name)[earlier.id]
            self._points[name] = {point.step: point.value for point in curve}
        points = self._points[name]
        if repr(points.setdefault(step, value)) != repr(value):  # NaN equals NaN here
            end = max(points) + 1
            points[end] = value
            self.run.recorder.log_metrics(end, {name: value})

    def note_changing_values(self, before: Mapping[str, int], after: Mapping[str, int]) -> None:
        self.changing_values |= {path for path in {*before, *after} if before.get(path) != after.get(path)}

    def differs(self, what: str) -> None:
        """Act on a difference from an earlier start of this run.

        Raises:
            NotTheSameRun: Unless the run must be continued.
        """
        if not self.must_continue:
            raise NotTheSameRun(what)
        self.not_exact(what)

    def score_tags(self) -> dict[str, Any]:
        """Return the tags of the score that the script has ended with.

        Raises:
            UserError: It has run to its end without logging `trainer.monitor`.
        """
        if not self.stopped_by:
            self.scores.require_logged()
        return self.scores.tags()

    def note_time_is_up(self) -> None:
        self.stopped_by = "time"
        self.say_once(f"The time is up, so call {self.fits} of fit ends at step {self.step}.")

    def end_for_time(self) -> NoReturn:
        """End the script before a call of `fit`. It would go on to score and save an untrained model."""
        self.stopped_by = "time"
        self.say_once(f"The time is up, so the script ends here, before call {self.fits + 1} of fit.")
        raise EndedEarly

    def cannot_resume_exactly(self, cause: str, is_resumed: bool = False) -> None:
        if is_resumed:
            self.not_exact(cause)
        else:
            self.say_once(f"warning: {cause}, so a resume would not be exact.")

    def not_exact(self, why: str) -> None:
        if self.say_once(f"warning: {self.run.recorder.name} goes on, but is no longer bit-exact: {why}."):
            self._inexact += f"; {why}" if self._inexact else f"from step {self.step}: {why}"
            self.run.recorder.set_tags({tags.NOT_BIT_EXACT: self._inexact})

    def say_once(self, message: str) -> bool:
        is_new = message not in self._said
        if is_new:
            self._said.add(message)
            note(message)
        return is_new

    def state(self) -> dict[str, Any]:
        return self.scores.state() | {"logged_at": self._logged_at, "lost_at": self.lost_at}

    def restore(self, state: Mapping[str, Any], progress: Progress) -> None:
        self.scores.restore(state, progress.best_scores)
        self.step = progress.step
        self.lost_at = state.get("lost_at")
        self._logged_at = dict(state["logged_at"])
        # Each checkpoint has the time of all calls up to it.
        counted = self._restored_seconds
        self._restored_seconds = progress.seconds
        self.run.cadence.ledger.add(
            {phase: spent - counted.get(phase, 0) for phase, spent in progress.seconds.items()}
        )

    def _record_device(self, device: Device) -> None:
        if current_run() is self and device.description != self.run.device.description:
            self.run.recorder.set_tags({tags.DEVICE: device.description})
        self.run = replace(self.run, device=device)

    def _judge(self, step: int, scores: Mapping[str, float], is_epoch: bool) -> None:
        self.scores.take(step, scores, is_epoch)
        if self.scores.progress.stopped_by:
            self.stopped_by = "pruning"
            raise EndedEarly


def current_run() -> ScriptRun | None:
    """Return the script's run, or None in a process that the script has forked, which must not write it."""
    if _active and _active[-1]._process == os.getpid():
        return _active[-1]
    return None


def log(**values: float) -> None:
    """Record the script's own numbers with its run, as in `orchestrator.log(test_accuracy=0.93)`.

    Under plain Python there is no run, and this does nothing.

    Raises:
        UserError: A value is not one number.
    """
    numbers = {}
    for name, value in values.items():
        try:
            numbers[name] = float(value)
        except (TypeError, ValueError):
            raise UserError(
                f"orchestrator.log takes numbers, and {name} is a {type(value).__name__}."
            ) from None
    if numbers and (script := current_run()):
        with script.failed_writes.noting():
            script.log(numbers)
