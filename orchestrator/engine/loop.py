"""The outer loop. It calls many compiled steps at a time, and runs callbacks and saves between the calls."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from orchestrator.engine.cadence import Cadence
from orchestrator.engine.callbacks.base import Callback, Evaluator, StatefulCallback
from orchestrator.engine.feeder import BatchSource, Feeder
from orchestrator.engine.progress import Progress
from orchestrator.engine.state import Saver
from orchestrator.engine.stepper import DeviceBlock, Stepper
from orchestrator.errors import Stopped
from orchestrator.runtime.signals.stop import Hung
from orchestrator.store.checkpoints.file import Checkpoint


@dataclass(frozen=True)
class Loop:
    stepper: Stepper
    batches: BatchSource
    cadence: Cadence
    saver: Saver
    callbacks: Sequence[Callback] = ()

    def run(self, progress: Progress) -> None:
        """Train until `progress` has finished, updating it in place.

        Raises:
            Stopped: On a signal, once a checkpoint is on disk. If the user's code hung where no state is
                whole, that is an earlier checkpoint.
            Diverged: When the loss or the weights stop being finite.
        """
        for callback in self.callbacks:
            if isinstance(callback, StatefulCallback):
                self.saver.add(callback.state_name, callback, progress)
        with contextlib.ExitStack() as stack:
            for callback in self.callbacks:
                stack.enter_context(callback.running(progress))
            feeder = stack.enter_context(Feeder(self.batches, self.stepper, self._steps_for_call))
            stack.callback(self._wait_for_saving)
            stack.enter_context(self.cadence.running(progress))
            self._run_due_actions(progress)  # a resumed run may have been stopped while it evaluated
            while not progress.finished:
                with self._saving_if_stopped(progress):
                    self.cadence.raise_if_stopping(progress)
                self._advance(feeder, progress)
                # Before the actions, so that they score and save this step as the last.
                if self._ends_for_time(progress):
                    progress.stopped_by = "time"
                self._run_due_actions(progress)

    def _ends_for_time(self, progress: Progress) -> bool:
        if progress.finished or not self.cadence.is_out_of_time():
            return False
        return all(callback.allows_ending() for callback in self.callbacks)

    def _advance(self, feeder: Feeder, progress: Progress) -> None:
        ledger = self.cadence.ledger
        stop = self.cadence.stop
        for callback in self.callbacks:
            callback.before_steps(progress)
            stop.raise_if_hung()
        if progress.finished:  # a callback has found that no batch is left
            self.saver.checkpoints.save(self._snapshot(progress))
            return
        with self._saving_if_stopped(progress), ledger.phase("input"):
            with stop.saving_if_stuck(lambda: self._save_now(self._unchecked_snapshot(progress))):
                steps = feeder.take(progress)
            stop.raise_if_hung()
        if not self.stepper.is_compiled(steps):
            self._compile(steps, progress)
        with ledger.phase("compute"):
            self.stepper.run(steps, progress)
        self.cadence.adapt(steps.block.count)
        for callback in self.callbacks:
            callback.after_steps(progress, steps.block)
            stop.raise_if_hung()

    def _compile(self, steps: DeviceBlock, progress: Progress) -> None:
        with self.cadence.ledger.phase("compile"):
            with self._saving_if_stopped(progress):
                compile_loop = self.stepper.trace(steps)
            # XLA locks the variables while it compiles, and a stop must not have to wait for them.
            snapshot = None
            if steps.form.uses_xla and progress.step:
                snapshot = self._snapshot(progress)
            with self._saving_if_stopped(progress, snapshot):
                self.cadence.stop.wait_for(compile_loop)

    def _run_due_actions(self, progress: Progress) -> None:
        if progress.reviewed_step == progress.step:
            return
        self._call_due_callbacks(progress)
        progress.reviewed_step = progress.step
        # Saved after scoring and logging, so that a resumed run keeps its best score, patience and curve.
        checkpoints = self.saver.checkpoints
        checkpoints.raise_if_failed()
        is_best = progress.best_step == progress.step
        has_new_best = is_best or checkpoints.has_unwritten_best
        is_due = self.cadence.save_due(progress, has_new_best, checkpoints.write_s)
        if not (is_due or is_best):
            return
        with self.cadence.ledger.phase("saving"):
            # A large model's best is written at once, or two copies could be in memory together.
            if is_due or self.saver.state.is_large:
                checkpoints.save(self._snapshot(progress))
            else:
                checkpoints.hold_best(self._snapshot(progress))

    def _call_due_callbacks(self, progress: Progress) -> None:
        evaluates = any(isinstance(each, Evaluator) and each.is_due(progress) for each in self.callbacks)

        def is_due(callback: Callback) -> bool:
            return (evaluates and callback.follows_evaluation) or callback.is_due(progress)

        logs: dict[str, float] = {}
        stop = self.cadence.stop
        before = None
        if any(callback.needs_snapshot and is_due(callback) for callback in self.callbacks):
            with self.cadence.ledger.phase("saving"):
                before = self._unchecked_snapshot(progress)
        for callback in filter(is_due, self.callbacks):
            try:
                with stop.saving_if_stuck(lambda: self._save_now(before)):
                    callback.on_due(progress, logs)
                stop.raise_if_hung()
            except Stopped as stopped:
                if before:
                    self._save_now(before)
                elif callback.can_be_cut_short or not isinstance(stopped, Hung):
                    self.saver.checkpoints.save(self._snapshot(progress))
                raise

    def _save_now(self, snapshot: Checkpoint | None) -> None:
        if snapshot and snapshot.step and self.saver.state.is_finite(snapshot):
            self.saver.checkpoints.save(snapshot)
        self.saver.checkpoints.wait()

    def _unchecked_snapshot(self, progress: Progress) -> Checkpoint:
        """Take any weights. Those that are not finite are shown to the callbacks, and fail the next save."""
        saver = replace(self.saver, requires_finite=False)
        return replace(self, saver=saver)._snapshot(progress)

    def _steps_for_call(self, step: int, total_steps: int) -> int:
        ahead = [self.cadence.steps_until_due(step), *(each.steps_until_due(step) for each in self.callbacks)]
        until_due = min([total_steps - step, *filter(None, ahead)])
        return self.cadence.steps_for_call(until_due, self.stepper.capacity)

    def _snapshot(self, progress: Progress) -> Checkpoint:
        progress.seconds = self.cadence.ledger.seconds()
        for callback in self.callbacks:
            callback.before_saving(progress)
        return self.saver.snapshot(progress)

    @contextlib.contextmanager
    def _saving_if_stopped(self, progress: Progress, snapshot: Checkpoint | None = None) -> Iterator[None]:
        try:
            yield
        except Stopped:
            if progress.step:
                self.saver.checkpoints.save(snapshot or self._snapshot(progress))
            raise

    def _wait_for_saving(self) -> None:
        with self.cadence.ledger.phase("saving"):
            self.saver.checkpoints.wait()
