"""The post-mortem of a config's run: how its steps are replayed and its rows named, and how it fails."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.config.schema import Config
from orchestrator.data.batches import Batches, Draw, read_block
from orchestrator.data.cache.arrays import ArrayRows
from orchestrator.data.dataset import Dataset
from orchestrator.data.fields import Batch, row_count
from orchestrator.data.origins import column_at, find_origins
from orchestrator.engine.evaluation import as_tensors, batch_signature
from orchestrator.engine.fast_paths.layers import fast_layers
from orchestrator.engine.postmortem.culprits import Cell
from orchestrator.engine.postmortem.examination import examine
from orchestrator.engine.postmortem.inquiry import Fault
from orchestrator.engine.postmortem.probe import StepProbe
from orchestrator.engine.postmortem.replay_source import (
    Advice,
    NamedRow,
    ReplaySource,
    first_batch,
    run_block,
)
from orchestrator.engine.progress import Diverged, Progress
from orchestrator.engine.state import Saver
from orchestrator.engine.step_randomness import traced_from_seed
from orchestrator.engine.stepper import Stepper
from orchestrator.errors import RunFailed
from orchestrator.runs import provenance
from orchestrator.runs.open_run import OpenRun
from orchestrator.store.tracking import tags
from orchestrator.tasks.base import Task
from orchestrator.tasks.sums import Tensors, split_measures


class TaskReplaySource(ReplaySource):
    advice = Advice(
        "Lower optimizer.learning_rate, or set optimizer.global_clipnorm=1.", "trainer.precision="
    )

    def __init__(
        self,
        saver: Saver,
        stepper: Stepper,
        config: Config,
        task: Task,
        batches: Batches,
        dataset: Dataset,
    ) -> None:
        super().__init__(saver, stepper, start_step=0 if config.trainer.postmortem_seconds else None)
        self._config = config
        self._task = task
        self._batches = batches
        self._dataset = dataset
        self._progress = Progress()

    def before_steps(self, progress: Progress) -> None:
        self._progress = progress
        self._note_rates(progress.step, (progress.plateau_scale, list(progress.base_rates)))

    def batch(self, step: int) -> Batch | None:
        if step < 0:
            return None
        draw = self._batches.draw(step, 1)
        return self._batches.rows.take(draw.rows[0], draw.widths)

    def run(self, step: int, most: int) -> tuple[int, bool]:
        (scale, base_rates), most = self._rates_at(step, most)
        progress = replace(self._progress, step=step, sums={}, plateau_scale=scale, base_rates=base_rates)
        try:
            run_block(self._stepper, self._batches.take(step, most), progress)
        except Diverged:
            return progress.step - step, False
        return progress.step - step, True

    def probed_step(self, probe: StepProbe) -> Callable[[Batch, int], Mapping[str, Any]]:
        task = self._task
        config = self._config
        traces = {}

        def watched(batch: Tensors, seed: tf.Tensor) -> Tensors:
            def step() -> list[tf.Tensor]:
                return [split_measures(task.train_step(batch, seed), batch)[0]["loss"].total]

            return probe.watch(step, batch)

        def run(rows: Batch, step: int) -> Tensors:
            draw = Draw(step, np.arange(row_count(rows))[None])
            block = read_block(ArrayRows(dict(rows)), draw, self._batches.transform, config.seed)
            batch = first_batch(block)
            parts = task.micro_batches = min(self._stepper.plan.micro_batches, block.rows)
            if parts not in traces:
                with contextlib.ExitStack() as stack:
                    if config.trainer.fast_paths:
                        stack.enter_context(fast_layers())
                    signature = batch_signature(batch, task.fields)
                    traces[parts] = traced_from_seed(watched, signature, tf.TensorSpec([2], tf.int32))
            seed = np.array([config.seed, step], np.uint32).astype(np.int32)
            return traces[parts](as_tensors(batch), tf.constant(seed))

        return run

    def name_rows(
        self, step: int, cells: Mapping[int, Sequence[Cell]], goes_on: Callable[[], bool]
    ) -> list[NamedRow]:
        dataset = self._dataset
        drawn = self._batches.draw(step, 1).rows[0]
        # With `data.negatives`, each stored pair is followed by those that are made from it.
        group = len(self._batches.rows) // len(dataset.splits["train"])
        numbers = {place: int(drawn[place]) for place in sorted(cells, key=drawn.__getitem__)}
        stored_rows = {row // group for row in numbers.values()}
        origins = find_origins(dataset, self._config.data, stored_rows, goes_on)
        named = []
        for place, number in numbers.items():
            origin = origins[number // group]
            if number % group:
                named.append(NamedRow(f"a negative pair for {origin.place}", origin.record))
                continue
            columns = (column_at(dataset.preprocessor, *cell) for cell in cells[place])
            values = {name: origin.cells[name] for name in columns if name in origin.cells}
            named.append(NamedRow(origin.place, origin.record, values))
        return named


@contextlib.contextmanager
def divergence_explained(run: OpenRun, source: TaskReplaySource) -> Iterator[None]:
    """Turn `Diverged` into the run's failure, with its cause and what to do."""
    try:
        yield
    except Diverged as error:
        recorder = run.recorder
        lines = [f"{error} {recorder.name} has failed."]
        finding = None
        if seconds := run.config.trainer.postmortem_seconds:
            first_step = 1
            if error.what == "loss":  # which is looked at after every step
                first_step = error.step
            fault = Fault(error.what, first_step, error.step)
            finding = examine(source, fault, seconds, run.cadence.stop, recorder.files)
            lines += [line for line in finding.message.splitlines() if line != str(error)]
        recorder.set_tags({tags.DIVERGED: error.step})
        if finding is None or finding.may_be_the_rate:
            if any(recorder.files.glob("checkpoints/*.npz")):
                lines.append(provenance.after_divergence(run.store, recorder.id, run.config))
            elif finding is None or finding.cause != "learning_rate":
                lines.append(source.advice.lower_the_rate)
        raise RunFailed("\n".join(lines)) from None
