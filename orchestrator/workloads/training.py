"""Put the loop together with the callbacks that every training has, be it a config's or a call of `fit`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.analysis.watch import RunDiagnoser
from orchestrator.engine.callbacks.base import Callback
from orchestrator.engine.callbacks.meter import Meter
from orchestrator.engine.callbacks.profiler import Profiler, SlowdownWatch
from orchestrator.engine.feeder import BatchSource
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.loop import Loop
from orchestrator.engine.progress import Progress
from orchestrator.engine.state import Saver
from orchestrator.engine.stepper import Stepper
from orchestrator.runs.open_run import OpenRun
from orchestrator.store.tracking import tags

ENDING_TAGS = (tags.WEIGHTS_SHA256, tags.STOPPED_EARLY, tags.PRUNED, tags.STEPS)


@dataclass(frozen=True)
class Training:
    """What a workload gives the loop, and what callbacks are made from.

    Attributes:
        own_callbacks: The workload's `Evaluator`, with those that must run right before or after it.
        rates: Those that the run itself sets.
        log_every: The steps in a logging window, or None for one window to each evaluation.
        watched_step: The traced step, unless the whole program is being diagnosed already.
    """

    run: OpenRun
    stepper: Stepper
    batches: BatchSource
    saver: Saver
    own_callbacks: Sequence[Callback]
    rates: LearningRates
    log_every: int | None = None
    token_fields: Collection[str] = ()
    watched_step: Any = None

    def train(self, progress: Progress) -> None:
        """Run the loop until `progress` has finished."""
        shared = filter(None, [make(self) for make in CALLBACKS])
        callbacks = [*self.own_callbacks, *shared]
        Loop(self.stepper, self.batches, self.run.cadence, self.saver, callbacks).run(progress)


def _slowdown_watch(training: Training) -> Callback | None:
    if training.watched_step is None:
        return None
    run = training.run
    watch = RunDiagnoser(run.cadence.ledger, training.watched_step, run.device.idle_gpus)
    return SlowdownWatch(watch, run.recorder.files)


def _meter(training: Training) -> Callback:
    run = training.run
    ledger = run.cadence.ledger
    return Meter(
        training.log_every, run.recorder, ledger, run.device.sample, training.rates, training.token_fields
    )


def profiler_of(run: OpenRun) -> Profiler:
    """Return the profiler, which does nothing without `trainer.profile_steps`."""
    steps = run.config.trainer.profile_steps or [0]
    return Profiler(range(*steps), run.recorder.files / "profile")


# A new callback is registered here. They run in this order, and one that may end the training comes before
# the meter, so that the last window is logged.
CALLBACKS: list[Callable[[Training], Callback | None]] = [
    _slowdown_watch,
    _meter,
    lambda training: profiler_of(training.run),
]


def continue_if_given_time(run: OpenRun, progress: Progress, more_tags: Mapping[str, str]) -> None:
    """Let a restored training go on, if it had ended for time and its budget is no longer spent."""
    if progress.stopped_by == "time" and not run.cadence.is_out_of_time():
        progress.stopped_by = None
        run.recorder.set_tags({**dict.fromkeys(ENDING_TAGS), **more_tags})
