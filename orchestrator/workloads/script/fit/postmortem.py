"""The post-mortem of a call of `fit`. The script goes on afterwards, as it does under Keras."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.analysis.divergence import DIVERGENCE_FILE
from orchestrator.compat.keras import backend_variable, rate_variable
from orchestrator.data.batches import Block
from orchestrator.data.fields import Batch
from orchestrator.engine.postmortem.culprits import Cell
from orchestrator.engine.postmortem.examination import conclude, examine
from orchestrator.engine.postmortem.inquiry import NO_ROOM, Clues, Fault
from orchestrator.engine.postmortem.probe import StepProbe
from orchestrator.engine.postmortem.replay_source import Advice, NamedRow, ReplaySource, run_block
from orchestrator.engine.progress import Progress
from orchestrator.engine.state import Saver
from orchestrator.engine.stepper import Stepper
from orchestrator.engine.steps.keras_step import single_optimizers
from orchestrator.runs.open_run import OpenRun
from orchestrator.store.checkpoints.file import KINDS, Checkpoint
from orchestrator.terminal import warn
from orchestrator.workloads.script.fit.epochs import STATE
from orchestrator.workloads.script.fit.keras_callbacks import KerasCallbacks
from orchestrator.workloads.script.fit.past_batches import PastBatches
from orchestrator.workloads.script.fit.stream import EpochBlock, Stream
from orchestrator.workloads.script.session import ScriptRun


class FitReplaySource(ReplaySource):
    """Looks at the loss after each call and at the weights before each save, until a run's first fault.

    Make it where the call of `fit` begins, before a checkpoint is restored.
    """

    advice = Advice(
        "Lower the learning rate, give the optimizer global_clipnorm=1, or scale the inputs.", "the policy "
    )

    def __init__(
        self,
        script: ScriptRun,
        model: keras.Model,
        stream: Stream,
        stepper: Stepper,
        saver: Saver,
        callbacks: KerasCallbacks,
    ) -> None:
        self._is_watching = _wants_a_finding(script.run)
        start_step = None
        if self._is_watching and not stepper.step.is_divided:
            start_step = script.step
        super().__init__(saver, stepper, start_step)
        self._script = script
        self._model = model
        self._source = stream.source
        self._trainer = stepper
        self._past = PastBatches(stream.source, script.step)
        self._finite_at = script.step
        rates = map(rate_variable, single_optimizers(self.state.optimizers))
        self._rates = [backend_variable(rate) for rate in rates if rate is not None]
        if stepper.step.is_divided:
            self._rates = []  # nothing is replayed, and a mirrored rate has no one handle
        # Without any, a rate can change only between epochs. TerminateOnNaN only looks.
        self._has_batch_hooks = bool(set(callbacks.with_train_batch_hooks) - {"TerminateOnNaN"})

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        self._finite_at = progress.step
        with super().running(progress):
            yield

    def after_steps(self, progress: Progress, block: Block) -> None:
        if not self._is_watching:
            return
        super().after_steps(progress, block)
        self._past.add(block)
        assert isinstance(block, EpochBlock)
        if self._has_batch_hooks or block.position.batches == block.count or not self._changes:
            self._note_rates(block.step, [_read(rate) for rate in self._rates])
        if not _has_finite_losses(self._trainer.logs):
            self._examine(Fault("loss", block.step + 1, progress.step))

    def before_saving(self, progress: Progress) -> None:
        """Look at the weights, since a ReLU may turn NaN into 0 and so hide it from the loss."""
        is_stopping = self._script.run.cadence.stop.requested
        if self._is_watching and progress.step > self._finite_at and not is_stopping:
            weights = (tf.convert_to_tensor(each) for each in self._model.trainable_weights)
            if any(np.isnan(np.asarray(each)).any() for each in weights):
                self._examine(Fault("weights", self._finite_at + 1, progress.step))
            self._finite_at = progress.step
        super().before_saving(progress)

    @property
    def has_rows(self) -> bool:
        return self._past.has_rows

    @property
    def first_step(self) -> int:
        return self._past.first_step

    def batch(self, step: int) -> Batch | None:
        return self._past.batch(step)

    def run(self, step: int, most: int) -> tuple[int, bool]:
        rates, most = self._rates_at(step, most)
        for variable, rate in zip(self._rates, rates, strict=True):
            variable.assign(rate)
        block = self._past.take(step, most)
        assert block
        logs = self._logs_after(self._trainer.with_plan(self._trainer.plan), block)
        return block.count, _has_finite_losses(logs)

    def probed_step(self, probe: StepProbe) -> Callable[[Batch, int], Mapping[str, Any]]:
        model = self._model

        def watched(batch: Any) -> Any:
            return probe.watch(lambda: _losses(model.train_step(batch)), batch)

        stepper = Stepper(self._trainer.step.with_method(watched))

        def run(rows: Batch, step: int) -> Any:
            block = Block(step, 1, {name: values[None] for name, values in rows.items()})
            return self._logs_after(stepper, block)

        return run

    def _logs_after(self, stepper: Stepper, block: Block) -> Any:
        self._model.reset_metrics()
        run_block(stepper, block, Progress(block.step))
        return stepper.logs

    def name_rows(
        self, step: int, cells: Mapping[int, Sequence[Cell]], goes_on: Callable[[], bool]
    ) -> list[NamedRow]:
        return self._past.name_rows(step, cells, goes_on)

    def _progress_at(self, step: int) -> Progress:
        counters = {STATE: {"counters": self._trainer.step.counters.state()}}
        return Progress(step, callback_states=counters)

    def restore(self, checkpoint: Checkpoint, kinds: Collection[str] = KINDS) -> None:
        super().restore(checkpoint, kinds)
        self._trainer.step.counters.restore(checkpoint.progress["callback_states"][STATE]["counters"])

    def _examine(self, fault: Fault) -> None:
        run = self._script.run
        self._is_watching = False
        self._checkpoints.wait()
        if self._trainer.step.is_divided:
            why = "a fit that is divided among workers or shards cannot be replayed"
            if not run.team:
                why = "a fit under a distribution strategy cannot be replayed"
            report_unexamined(run, fault, why)
        elif not self.has_room:
            report_unexamined(run, fault, NO_ROOM)
        else:
            with run.cadence.ledger.phase("compile"):
                self._examine_and_put_back(run, fault)
        self._first_state = None
        self._past.clear()

    def _examine_and_put_back(self, run: OpenRun, fault: Fault) -> None:
        now = self.snapshot(fault.last)
        seeds = self._script.seeds.state()
        try:
            seconds = run.config.trainer.postmortem_seconds
            warn(examine(self, fault, seconds, run.cadence.stop, run.recorder.files).message)
        finally:
            self.restore(now)
            # Such a source may have read ahead meanwhile, and must not draw the same numbers again.
            if not self._source.draws_from_globals:
                self._script.seeds.restore(seeds)


def report_unexamined(run: OpenRun, fault: Fault, why: str) -> None:
    """Record a fault that cannot be looked into, unless the run has a finding or wants none."""
    if _wants_a_finding(run):
        warn(conclude(Clues(fault, obstacle=why), FitReplaySource.advice, run.recorder.files).message)


def _wants_a_finding(run: OpenRun) -> bool:
    return bool(run.config.trainer.postmortem_seconds) and not (run.recorder.files / DIVERGENCE_FILE).exists()


def _read(rate: tf.Variable) -> float:
    """Read a rate several times quicker than `numpy()`, which counts if each step returns to Python."""
    return float(tf.raw_ops.ReadVariableOp(resource=rate.handle, dtype=rate.dtype))


def _losses(logs: Any) -> list[Any]:
    """Return `loss`, or else all that have that word in their names, as in a GAN's step."""
    if not isinstance(logs, Mapping):
        return []
    found = {
        name: value for name, value in logs.items() if "loss" in str(name) and isinstance(value, tf.Tensor)
    }
    if "loss" in found:
        found = {"loss": found["loss"]}
    return [loss for loss in found.values() if loss.dtype.is_floating]


def _has_finite_losses(logs: Any) -> bool:
    return all(math.isfinite(each) for loss in _losses(logs) for each in loss.numpy().flat)
