"""`fit`'s epochs as a callback of the engine: Keras's hooks, validation, and their state."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import keras

from orchestrator.compat import keras_fit
from orchestrator.data.batches import Block
from orchestrator.engine.callbacks.base import Evaluator, Logs
from orchestrator.engine.progress import Progress
from orchestrator.engine.state import TrainingState
from orchestrator.engine.stepper import Stepper
from orchestrator.engine.steps.keras_step import KerasStep
from orchestrator.errors import UserError
from orchestrator.store.checkpoints.file import Checkpoint
from orchestrator.terminal import listed
from orchestrator.workloads.script.fit.call import FitCall
from orchestrator.workloads.script.fit.epoch_log import EpochLog
from orchestrator.workloads.script.fit.keras_callbacks import KerasCallbacks
from orchestrator.workloads.script.fit.read_ahead import ReadAhead, allowed_read_ahead
from orchestrator.workloads.script.fit.stream import EpochBlock, Position, Stream
from orchestrator.workloads.script.fit.validation import FitValidation
from orchestrator.workloads.script.session import ScriptRun

STATE = "fit"  # the name of the epochs' state in a checkpoint


@dataclass
class Epochs(Evaluator):
    """The first epoch has begun when this is made, because its first batch was needed to trace the step.

    Attributes:
        step: The undivided one, even where `stepper` divides it.
        train_function: Keras's own, which the stepper stands in for.
        is_in_batch: Whether `on_train_batch_begin` has been called for the steps that come next.
        logs: Keras's, of the last epoch that has ended.
    """

    script: ScriptRun
    model: keras.Model
    call: FitCall
    callbacks: KerasCallbacks
    epoch_log: EpochLog
    stream: Stream
    stepper: Stepper
    step: KerasStep
    validation: FitValidation | None
    epoch: int
    step_calls_python: bool
    train_function: Any
    is_in_batch: bool
    logs: dict[str, Any] | None = None
    _position: Position = field(default_factory=Position)
    _is_in_epoch: bool = True
    _is_over: bool = False
    _stored_graphs: dict[str, int] = field(default_factory=dict)

    def limit_reading(self) -> None:
        """Decide how far this epoch's data is read ahead. A callback may have given it the model."""
        makers = self.stream.source.makers()
        self.stream.read_ahead = allowed_read_ahead(makers, self.model, self.step_calls_python)
        self.stepper.limit_blocks(self.stream.most_steps)

    def before_steps(self, progress: Progress) -> None:
        while not (self._is_in_epoch or progress.finished):
            self.epoch += 1
            begin_epoch(self.model, self.callbacks, self.stream, self.epoch)
            self.limit_reading()
            self._position = Position()
            self._is_in_epoch = True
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
        ends_execution = batches % self.stream.steps_per_execution == 0
        if not self.callbacks.with_train_batch_hooks:
            if self.callbacks.progress_bars.callbacks:
                keras_fit.end_batch(self.callbacks.progress_bars, batches - 1, self.stepper.logs)
        elif self._is_over or ends_execution:
            self.is_in_batch = False
            keras_fit.end_batch(self.callbacks.all, self.stream.execution_end(batches) - 1, self.stepper.logs)
        if ends_execution and self.model.stop_training:
            self._is_over = True

    def is_due(self, progress: Progress) -> bool:
        return self._is_over

    def allows_ending(self) -> bool:
        # An epoch that is cut short would leave a point on the curves that no uninterrupted run has.
        return self._is_over

    def evaluate(self, progress: Progress) -> Logs:
        self._end_epoch(progress)
        traced = self.step.graph_digests.items()
        if any(self._stored_graphs.get(name, digest) != digest for name, digest in traced):
            self.script.not_exact("the model's step computes something else for a short batch")
        return {"epoch": self.epoch, **self.epoch_log.scores}

    def before_saving(self, progress: Progress) -> None:
        progress.best_scores = self.script.scores.progress.best_scores

    def state(self) -> dict[str, Any]:
        self.script.files.note_finished_writes()
        callbacks = self.callbacks.state()
        if lost := callbacks["objects"]["lost"]:
            self.script.cannot_resume_exactly(f"a checkpoint cannot hold {_listed(lost)}")
        return {
            "epoch": self.epoch,
            "is_in_epoch": self._is_in_epoch,
            "is_in_batch": self.is_in_batch,
            "logs": self.logs and keras.tree.map_structure(_plain, self.logs),
            "stream": self.stream.state(self._position),
            "validation": self.validation and self.validation.stream.state(),
            "callbacks": callbacks,
            "counters": self.step.counters.state(),
            "graphs": self._stored_graphs | self.step.graph_digests,
            "random": self.script.seeds.state(),
            "script": self.script.state(),
        }

    def replay(self, variables: TrainingState, checkpoint: Checkpoint) -> None:
        """Read the data up to where a checkpoint was saved, and say if it is not the same."""
        state = checkpoint.progress["callback_states"][STATE]
        if self.stream.read_ahead is ReadAhead.NONE:
            variables.restore(checkpoint)  # the next batch is made from them
        if not self.stream.restore(state["stream"]):
            self._report_other_batches(self.stream, "training")
        self._random_after_reading = self.script.seeds.state()
        if (
            self.validation
            and state["validation"]
            and not self.validation.stream.restore(state["validation"])
        ):
            self._report_other_batches(self.validation.stream, "validation")

    def restore(self, state: dict[str, Any]) -> None:
        """Go to the checkpoint that has been replayed, and say if that cannot be done exactly."""
        self.step.counters.restore(state["counters"])
        if lost := self.callbacks.restore(state["callbacks"]):
            self.script.not_exact(f"{_listed(lost)} could not be restored")
        # A source that was being read ahead had drawn more by the time of the save than it has now.
        was_reading_ahead = state["is_in_epoch"] and not self.stream.most_steps
        if self.stream.source.draws_from_globals and was_reading_ahead:
            self.script.seeds.restore(self._random_after_reading | {"keras": None})
        else:
            self.script.seeds.restore(state["random"])
        self.epoch = state["epoch"]
        self.logs = state["logs"]
        self.is_in_batch = state["is_in_batch"]
        self._is_in_epoch = state["is_in_epoch"]
        self._stored_graphs = state["graphs"]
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
        model = self.model
        if self.callbacks.with_train_batch_hooks and self.stream.has_run_out and not model.stop_training:
            self.callbacks.all.on_train_batch_begin(self.stream.execution_end(self._position.batches))
        logs = keras_fit.epoch_logs(model, self.stepper.logs)
        with self.script.run.cadence.ledger.phase("evaluation"):
            if self.validation and keras_fit.validates_after(model, self.epoch, self.call.validation_freq):
                logs |= {f"val_{name}": value for name, value in self.validation.evaluate().items()}
        self.callbacks.all.on_epoch_end(self.epoch, logs)
        self.logs = logs
        self._is_in_epoch = self._is_over = False
        if model.stop_training or self.epoch == self.call.epochs - 1:
            progress.total_steps = progress.step
            progress.stopped_by = None  # the call is whole, even if the time is up


def begin_epoch(model: keras.Model, callbacks: KerasCallbacks, stream: Stream, epoch: int) -> None:
    model.reset_metrics()
    callbacks.all.on_epoch_begin(epoch)
    callbacks.find_batch_hooks()
    # `fit` looks at `stop_training` after each batch.
    stream.has_hooks = bool(callbacks.with_train_batch_hooks or model.stop_training)
    stream.begin_epoch()


def _plain(value: Any) -> Any:
    if hasattr(value, "numpy"):
        return value.numpy()
    return value


def _listed(paths: Sequence[str]) -> str:
    return listed([path.removesuffix(":").replace("__main__.", "") for path in paths], 3)
