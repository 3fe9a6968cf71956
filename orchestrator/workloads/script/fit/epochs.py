"""`fit`'s epochs as a callback of the engine: Keras's hooks, validation, and their state."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras

from orchestrator.compat import keras_fit
from orchestrator.data.batches import Block
from orchestrator.engine.callbacks.base import Callback, Logs
from orchestrator.engine.feeder import Feeder
from orchestrator.engine.progress import Progress
from orchestrator.errors import UserError
from orchestrator.runtime.clock import TimeLedger
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.terminal import listed
from orchestrator.workloads.script.fit.keras_callbacks import KerasCallbacks
from orchestrator.workloads.script.fit.read_ahead import ReadAhead, allowed_read_ahead
from orchestrator.workloads.script.fit.scored_rows import StreamedTargets
from orchestrator.workloads.script.fit.stepper import ModelStepper
from orchestrator.workloads.script.fit.stream import EpochBlock, Position, Stream
from orchestrator.workloads.script.random_ops import RandomCounters
from orchestrator.workloads.script.session import ScriptRun

STATE = "fit"


@dataclass(frozen=True)
class Evaluator:
    """What `fit` does with its validation data. `stepper_for` gives a stepper once there is a batch."""

    model: keras.Model
    stream: Stream
    callbacks: KerasCallbacks
    stepper_for: Callable[[Stream], ModelStepper]
    frequency: Any
    ledger: TimeLedger
    recorder: Recorder

    @functools.cached_property
    def targets(self) -> StreamedTargets | None:
        """Made at the first batch, since the structure of the data may not be known before."""
        source = self.stream.source
        if source.is_cheap:
            return None
        return StreamedTargets(self.recorder, source.structure)

    def evaluate(self) -> dict[str, Any]:
        self.model.stop_evaluating = False
        self.callbacks.all.on_test_begin()
        self.model.reset_metrics()
        self.callbacks.find_batch_hooks()
        # `fit` looks at `stop_evaluating` after each batch.
        self.stream.has_hooks = bool(self.callbacks.with_test_batch_hooks or self.model.stop_evaluating)
        self.stream.begin_epoch()
        last_logs = {}
        if self.stream.next_item is None:
            self.callbacks.all.on_test_batch_begin(0)
        else:
            last_logs = self._run_batches()
        logs = keras_fit.pythonify_logs(keras_fit.epoch_logs(self.model, last_logs))
        if self.targets:
            self.targets.end_pass()
        self.callbacks.all.on_test_end(logs)
        return dict(logs)

    def _run_batches(self) -> Any:
        """Return the logs of the last step."""
        stream = self.stream
        hooks = self.callbacks.all
        stepper = self.stepper_for(stream)
        stepper.take_batches(stream.most_steps)
        progress = Progress(total_steps=1 << 62)
        is_over = False
        with Feeder(stream, stepper, lambda *_: stepper.capacity) as feeder:
            while not is_over:
                if stream.has_hooks and progress.step % stream.steps_per_execution == 0:
                    hooks.on_test_batch_begin(progress.step)
                steps = feeder.take(progress)
                if not stepper.is_compiled(steps):
                    with self.ledger.phase("compile"):
                        stepper.trace(steps)()
                stepper.run(steps, progress)
                if self.targets:
                    self.targets.add(steps.block)
                is_over = stream.is_over_at(steps.block)
                if stream.has_hooks and (is_over or progress.step % stream.steps_per_execution == 0):
                    hooks.on_test_batch_end(_execution_end(stream, progress.step) - 1, stepper.logs)
                    if self.model.stop_evaluating:
                        return stepper.logs
        if stream.has_hooks and stream.has_run_out:
            hooks.on_test_batch_begin(_execution_end(stream, progress.step))
        return stepper.logs


@dataclass
class Epochs(Callback):
    """The first epoch has begun when this is made, because its first batch was needed to trace the step.

    Attributes:
        train_function: Keras's own, which the stepper stands in for.
        is_in_batch: Whether `on_train_batch_begin` has been called for the steps that come next.
    """

    script: ScriptRun
    model: keras.Model
    callbacks: KerasCallbacks
    stream: Stream
    stepper: ModelStepper
    counters: RandomCounters
    evaluator: Evaluator | None
    epoch: int
    last_epoch: int
    step_calls_python: bool
    train_function: Any
    is_in_batch: bool
    logs: dict[str, Any] | None = None  # of the last epoch that has ended
    _position: Position = field(default_factory=Position)
    _is_in_epoch: bool = True
    _is_over: bool = False
    _stored_graphs: dict[str, int] = field(default_factory=dict)

    def limit_reading(self) -> None:
        """Decide how far this epoch's data is read ahead. A callback may have given it the model."""
        makers = self.stream.source.makers()
        self.stream.read_ahead = allowed_read_ahead(makers, self.model, self.step_calls_python)
        self.stepper.take_batches(self.stream.most_steps)

    def before_steps(self, progress: Progress) -> None:
        while not (self._is_in_epoch or progress.finished):
            self.epoch += 1
            begin_epoch(self.model, self.callbacks, self.stream, self.epoch)
            self.limit_reading()
            self._position, self._is_in_epoch = Position(), True
            if self.stream.next_item is None:  # the data ran out just where the last epoch ended
                self._end_epoch(progress)
        if self.callbacks.with_train_batch_hooks and not (self.is_in_batch or progress.finished):
            self.callbacks.all.on_train_batch_begin(self._position.batches)
            self.is_in_batch = True
        if not progress.finished and self.model.train_function is not self.train_function:
            raise UserError(
                "A callback compiled the model again, or replaced its train_function, during fit.\n"
                "Compile between two calls of fit, and give the second one initial_epoch."
            )

    def after_steps(self, progress: Progress, block: Block) -> None:
        assert isinstance(block, EpochBlock)
        self._position = block.position
        self.script.step = progress.step
        self._is_over = self.stream.is_over_at(block)
        batches = block.position.batches
        if not self.callbacks.with_train_batch_hooks:
            if self.callbacks.progress_bars.callbacks:
                keras_fit.end_batch(self.callbacks.progress_bars, batches - 1, self.stepper.logs)
        elif self._is_over or batches % self.stream.steps_per_execution == 0:
            self.is_in_batch = False
            keras_fit.end_batch(
                self.callbacks.all, _execution_end(self.stream, batches) - 1, self.stepper.logs
            )
        if batches % self.stream.steps_per_execution == 0:
            self._is_over |= bool(self.model.stop_training)

    def is_due(self, progress: Progress) -> bool:
        return self._is_over

    def on_due(self, progress: Progress, logs: Logs) -> None:
        logs["epoch"] = self.epoch
        self._end_epoch(progress)
        traced = self.stepper.graph_digests.items()
        if any(self._stored_graphs.get(name, digest) != digest for name, digest in traced):
            self.script.not_exact("the model's step computes something else for a short batch")

    def before_saving(self, progress: Progress) -> None:
        self.script.files.note_finished_writes()
        callbacks = self.callbacks.state()
        progress.callback_states[STATE] = {
            "epoch": self.epoch,
            "is_in_epoch": self._is_in_epoch,
            "is_in_batch": self.is_in_batch,
            "logs": self.logs and keras.tree.map_structure(_plain, self.logs),
            "stream": self.stream.state(self._position),
            "validation": self.evaluator and self.evaluator.stream.state(),
            "callbacks": callbacks,
            "counters": self.counters.state(),
            "graphs": self._stored_graphs | self.stepper.graph_digests,
            "random": self.script.seeds.state(),
            "script": self.script.state(),
        }
        if lost := callbacks["objects"]["lost"]:
            self.script.say_once(
                f"warning: a checkpoint cannot hold {_listed(lost)}, so a resume would not be exact."
            )

    def restore(self, progress: Progress, restore_variables: Callable[[], None]) -> None:
        """Go to where a checkpoint was saved, and say if that cannot be done exactly."""
        state, script = progress.callback_states[STATE], self.script
        if self.stream.read_ahead is ReadAhead.NONE:
            restore_variables()  # the next batch is made from them
        if not self.stream.restore(state["stream"]):
            self._report_other_batches(self.stream, "training")
        after_reading = script.seeds.state()
        if self.evaluator and state["validation"] and not self.evaluator.stream.restore(state["validation"]):
            self._report_other_batches(self.evaluator.stream, "validation")
        # After the data, whose random layers may be the model's own.
        restore_variables()
        self.counters.restore(state["counters"])
        if lost := self.callbacks.restore(state["callbacks"]):
            script.not_exact(f"{_listed(lost)} could not be restored")
        # A source that was being read ahead had drawn more by the time of the save than it has now.
        was_reading_ahead = state["is_in_epoch"] and not self.stream.most_steps
        keeps_reading = self.stream.source.draws_from_globals and was_reading_ahead
        script.seeds.restore(after_reading | {"keras": None} if keeps_reading else state["random"])
        script.restore(state["script"], progress)
        self.epoch, self.logs, self._stored_graphs = state["epoch"], state["logs"], state["graphs"]
        self._is_in_epoch, self.is_in_batch = state["is_in_epoch"], state["is_in_batch"]
        self._position = Position(state["stream"]["lengths"][-1], state["stream"]["digest"])
        if self._is_in_epoch:
            self.callbacks.progress_bars.on_epoch_begin(self.epoch)

    def _report_other_batches(self, stream: Stream, kind: str) -> None:
        if allowed_read_ahead(stream.source.makers(), self.model, False) is ReadAhead.NONE:
            self.script.not_exact(f"the {kind} data is made from the model, so it cannot be read again")
        else:
            self.script.has_read_again = True
            self.script.differs(f"the {kind} data of call {self.script.fits} of fit changed")

    def _end_epoch(self, progress: Progress) -> None:
        if self.callbacks.with_train_batch_hooks and self.stream.has_run_out and not self.model.stop_training:
            self.callbacks.all.on_train_batch_begin(_execution_end(self.stream, self._position.batches))
        logs, evaluator = keras_fit.epoch_logs(self.model, self.stepper.logs), self.evaluator
        with self.script.run.cadence.ledger.phase("evaluation"):
            if evaluator and keras_fit.validates_after(self.model, self.epoch, evaluator.frequency):
                logs |= {f"val_{name}": value for name, value in evaluator.evaluate().items()}
        self.callbacks.all.on_epoch_end(self.epoch, logs)
        self.logs, self._is_in_epoch, self._is_over = logs, False, False
        if self.model.stop_training or self.epoch == self.last_epoch:
            progress.total_steps = progress.step


def begin_epoch(model: keras.Model, callbacks: KerasCallbacks, stream: Stream, epoch: int) -> None:
    model.reset_metrics()
    callbacks.all.on_epoch_begin(epoch)
    callbacks.find_batch_hooks()
    # `fit` looks at `stop_training` after each batch.
    stream.has_hooks = bool(callbacks.with_train_batch_hooks or model.stop_training)
    stream.begin_epoch()


def _execution_end(stream: Stream, batches: int) -> int:
    """Round up to whole executions, as `fit` does for its hooks even where the last is short."""
    return math.ceil(batches / stream.steps_per_execution) * stream.steps_per_execution


def _plain(value: Any) -> Any:
    return value.numpy() if hasattr(value, "numpy") else value


def _listed(paths: Sequence[str]) -> str:
    return listed([path.removesuffix(":").replace("__main__.", "") for path in paths], 3)
