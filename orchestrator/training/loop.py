"""The outer loop. It calls many compiled steps at a time, and evaluates, logs and saves between the calls."""

import math
import time
from dataclasses import dataclass, field

from orchestrator.config.training import ScheduleSettings
from orchestrator.diagnostics.clock import TimeLedger
from orchestrator.diagnostics.watch import RunWatch
from orchestrator.errors import Stopped
from orchestrator.terminal import warn
from orchestrator.tracking.recorder import Recorder
from orchestrator.training.cadence import Cadence
from orchestrator.training.checkpoint_file import Checkpoint
from orchestrator.training.checkpoints import Checkpoints
from orchestrator.training.display import Display
from orchestrator.training.feeder import Feeder
from orchestrator.training.meter import Meter
from orchestrator.training.profiler import Profiler
from orchestrator.training.progress import Diverged, Progress
from orchestrator.training.schedule import rate_factors
from orchestrator.training.state import TrainingState
from orchestrator.training.stepper import Load, Stepper
from orchestrator.training.stop import Stop
from orchestrator.training.validation import Validation

# New best weights are written this soon, so that an unfinished run can be used. Large ones wait longer, so
# that writing them takes no more than this share of the time.
_BEST_WRITTEN_WITHIN_S, _BEST_WRITING_SHARE = 3.0, 0.005


@dataclass
class Loop:
    progress: Progress
    state: TrainingState
    stepper: Stepper
    feeder: Feeder
    cadence: Cadence
    schedule: ScheduleSettings
    validation: Validation
    checkpoints: Checkpoints
    save_every_s: float | None
    recorder: Recorder
    meter: Meter
    ledger: TimeLedger
    watch: RunWatch
    display: Display
    profiler: Profiler
    stop: Stop
    _saved_at: float = field(default_factory=time.monotonic)
    _before_compiling: Checkpoint | None = None

    def run(self) -> None:
        progress = self.progress
        try:
            with self.stop.deferred():
                self._review()
                while not progress.finished:
                    self.stop.raise_if_requested()
                    self._advance()
                    self._review()
        except Stopped:
            if progress.step:
                self.checkpoints.save(self._before_compiling or self._snapshot())
            raise
        finally:
            self.profiler.close()
            with self.ledger.phase("saving"):
                self.checkpoints.wait()

    def _advance(self) -> None:
        progress, started = self.progress, time.perf_counter()
        self.profiler.before(progress.step)
        with self.ledger.phase("input"):
            load = self.feeder.take(progress.step)
        if not self.stepper.is_compiled(load):
            self._compile(load)
            started = time.perf_counter()
        factors = rate_factors(self.schedule, progress, progress.step, load.block.count)
        with self.ledger.phase("compute"):
            done, progress.sums = self.stepper.run(load, factors, progress.sums)
        progress.step += done
        if not math.isfinite(progress.sums["loss"][0]):
            raise Diverged(progress.step, "loss")
        self.feeder.adapt(done, time.perf_counter() - started)
        self.meter.count(load.block)
        self.display.stepped(progress)

    def _compile(self, load: Load) -> None:
        with self.ledger.phase("compile"):
            self.stepper.trace(load)
            # XLA locks the variables while it compiles, and a stop must not have to wait for them.
            self._before_compiling = self._snapshot()
            self.stop.wait_for(lambda: self.stepper.compile(load))
            self._before_compiling = None

    def _review(self) -> None:
        """Do what is due at this step. A resumed run starts here, in case it was stopped while evaluating."""
        progress = self.progress
        if progress.reviewed_step == progress.step:
            return
        is_logged = self.cadence.log_due(progress.step)
        is_evaluated = self.cadence.evaluation_due(progress.step)
        # Read before a plateau lowers it. An evaluation may end the run, which is then logged.
        metrics = self._learning_rate() if is_logged or is_evaluated else {}
        if is_evaluated:
            with self.ledger.phase("evaluation"):
                self.validation.run(progress)
            self.display.evaluated(progress)
        if is_logged or progress.finished:
            self._log(metrics)
        elif is_evaluated:
            self.recorder.log_metrics(progress.step, self.meter.read_time())
        progress.reviewed_step = progress.step
        # Saved after scoring and logging, so that a resumed run keeps its best score, patience and curve.
        self._save_if_due()

    def _learning_rate(self) -> dict[str, float]:
        (factor,) = rate_factors(self.schedule, self.progress, self.progress.step - 1, 1)
        rates = self.stepper.base_rates
        return {"train/learning_rate": rates[0] * factor} if len(rates) else {}

    def _log(self, metrics: dict[str, float]) -> None:
        progress = self.progress
        # The last step's time is logged when the run has really ended.
        times = {} if progress.finished else self.meter.read_time()
        self.recorder.log_metrics(progress.step, metrics | self.meter.read_window() | times)
        # The last, short window stays open, so that an extended run has the curve of a longer one.
        if self.cadence.log_due(progress.step):
            progress.sums = {}
        for finding in self.watch.early_findings(self.recorder.files):
            warn(finding.message)

    def _save_if_due(self) -> None:
        progress, checkpoints = self.progress, self.checkpoints
        checkpoints.raise_if_failed()
        is_best = progress.best_step == progress.step
        unsaved_s = time.monotonic() - self._saved_at
        best_waits_s = max(_BEST_WRITTEN_WITHIN_S, checkpoints.last_write_s / _BEST_WRITING_SHARE)
        is_due = (
            progress.finished
            or self.cadence.save_due(progress.step)
            or (self.save_every_s is not None and unsaved_s >= self.save_every_s)
            or ((is_best or checkpoints.has_unwritten_best) and unsaved_s >= best_waits_s)
        )
        if is_due or is_best:
            with self.ledger.phase("saving"):
                (checkpoints.save if is_due else checkpoints.hold_best)(self._snapshot())
        if is_due:
            self._saved_at = time.monotonic()

    def _snapshot(self) -> Checkpoint:
        self.progress.seconds = self.ledger.seconds()
        checkpoint = self.state.snapshot(self.progress)
        if not self.state.is_finite(checkpoint):
            raise Diverged(self.progress.step, "weights")
        return checkpoint
