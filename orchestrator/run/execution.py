"""Wire a run's parts together, train, and record how it ended."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.config.user_code import import_object
from orchestrator.data.batches import Batches, in_order
from orchestrator.data.dataset import Dataset
from orchestrator.data.fields import Batch
from orchestrator.data.negatives import with_negatives
from orchestrator.diagnostics.graph import stateful_random_ops
from orchestrator.diagnostics.watch import RunWatch
from orchestrator.errors import RunFailed
from orchestrator.inference.graph import export_graph
from orchestrator.inference.model_files import GRAPH
from orchestrator.run import settling
from orchestrator.run.assembly import build_hooks, build_task, fresh_keras
from orchestrator.run.finishing import finish, score_tags
from orchestrator.run.launch import Launch
from orchestrator.run.numerics import Numerics
from orchestrator.run.provenance import conventions_of
from orchestrator.run.result import RunResult
from orchestrator.run.starting_point import starting_point
from orchestrator.tasks.base import Task, count_weights, overrides
from orchestrator.terminal import note, warn
from orchestrator.tracking import tags
from orchestrator.training.cadence import Cadence, plan_cadence, rough_step_seconds
from orchestrator.training.checkpoints import Checkpoints
from orchestrator.training.display import Display
from orchestrator.training.evaluation import (
    Scored,
    Scorer,
    as_tensors,
    batch_signature,
    evaluation_batch_size,
    trace_scorer,
)
from orchestrator.training.feeder import Feeder, block_capacity
from orchestrator.training.loop import Loop
from orchestrator.training.meter import Meter
from orchestrator.training.profiler import Profiler
from orchestrator.training.progress import Progress, Pruner
from orchestrator.training.state import TrainingState
from orchestrator.training.stepper import Stepper
from orchestrator.training.tuning import Tuner
from orchestrator.training.validation import Hook, Validation

_EXAMPLE_ROWS = 2


class Execution:
    # These need TensorFlow's state for the run, so `_build` sets them.
    task: Task
    hooks: list[Hook]
    cadence: Cadence
    signature: dict[str, tf.TensorSpec]
    stepper: Stepper
    scorer: Scorer | None
    state: TrainingState

    def __init__(self, launch: Launch, dataset: Dataset, prune: Pruner | None) -> None:
        self.launch, self.dataset, self.prune = launch, dataset, prune
        self.recorder, self.ledger = launch.recorder, launch.ledger
        self.config = config = launch.config
        self.recorded = Numerics.read(self.recorder.files)
        self.splits = with_negatives(dataset.splits, config.data.negatives)
        transform = import_object(config.data.batch_transform) if config.data.batch_transform else None
        fields, size = dataset.preprocessor.fields, config.trainer.batch_size
        self.batches = Batches(self.splits["train"], fields, size, config.seed, transform)
        self.checkpoints = Checkpoints(self.recorder.files, config.checkpoint.keep, self.recorder.sync)
        self.watch = RunWatch(self.ledger)

    def run(self) -> RunResult:
        launch = self.launch
        with fresh_keras(self.config), contextlib.closing(self.checkpoints), _memory_errors():
            self._build()
            total_steps = self.cadence.total_steps
            progress = starting_point(launch, self.task, self.state, self.checkpoints, total_steps)
            if (progress.step or self.config.init_from) and self.state.renew_constants():
                self._trace()
            self._export_graph()
            with self.ledger.phase("compile"):
                self._tune(progress)
            self._announce(progress)
            with self.ledger.phase("other"):
                self._train(progress)
                score = self._score if self.scorer else None
                return finish(launch, self.dataset, self.task, self.state, progress, score)

    @property
    def _is_validated(self) -> bool:
        return bool(self.scorer) and "validation" in self.splits

    def _build(self) -> None:
        config, preprocessor, strategy = self.config, self.dataset.preprocessor, self.launch.device.strategy
        train, batches = self.splits["train"], self.batches
        example = train.take(np.arange(min(_EXAMPLE_ROWS, len(train))))
        self.hooks = build_hooks(config)
        conventions = conventions_of(self.launch.run_tags)
        task = build_task(config, preprocessor, self.splits, as_tensors(example), strategy, conventions)
        self.task = task
        if overrides(task, "after_evaluation"):
            self.hooks.insert(0, task.after_evaluation)
        step_s = rough_step_seconds(count_weights(task), batches.size)
        earlier_log_every = self.recorded.log_every if self.recorded else None
        self.cadence = plan_cadence(config, batches.steps_per_epoch, step_s, earlier_log_every)
        # A batch transform may give the steps other shapes than evaluation sees.
        first_batch = {name: values[0] for name, values in batches.take(0, 1).arrays.items()}
        step_signature = batch_signature(first_batch, preprocessor.fields)
        capacity = block_capacity(first_batch, self.cadence, batches.steps_per_epoch)
        self.stepper = Stepper(task, strategy, step_signature, config.seed, batches.size, capacity)
        earlier_micro_batches = self.recorded.micro_batches if self.recorded else 1
        self.stepper.micro_batches = config.trainer.accumulate or earlier_micro_batches
        self.signature = batch_signature(example, preprocessor.fields)
        step = self._trace()
        self.watch.inspect_step(step)
        self.state = TrainingState(task, step)
        self._point_out_limits(step)

    def _point_out_limits(self, step: Any) -> None:
        if not self._is_validated:
            if self.config.trainer.patience:
                note("There is no validation, so trainer.patience has no effect.")
            if self.config.schedule.kind == "plateau":
                note("There is no validation, so schedule=plateau has no effect.")
        if names := stateful_random_ops(step):
            warn(
                f"the step uses stateful random ops ({', '.join(names)}), "
                "so this run cannot be repeated or resumed bit for bit.\n"
                "Use tf.random.stateless_* with the step's seed, "
                "or keras.random with a keras.random.SeedGenerator."
            )

    def _trace(self) -> Any:
        with self.ledger.phase("compile"):
            with self.launch.device.strategy.scope():
                step = self.stepper.trace_anew()
            self.scorer = trace_scorer(self.task, self.signature) if overrides(self.task, "measure") else None
        return step

    def _tune(self, progress: Progress) -> None:
        launch, stepper = self.launch, self.stepper
        tuner = Tuner(stepper, self.state, self.batches, launch.stop)
        settling.tune(launch, self.task, tuner, self.recorded, progress.total_steps - progress.step)
        numerics = Numerics.of(launch.device, stepper.uses_xla, stepper.micro_batches, self.cadence.log_every)
        settling.record(launch, numerics, self.recorded, progress)

    def _export_graph(self) -> None:
        if not (self.recorder.files / GRAPH).exists():
            export_graph(self.task, self.scorer, self.signature, self.state, self.recorder.files / GRAPH)

    def _announce(self, progress: Progress) -> None:
        device, stepper = self.launch.device, self.stepper
        self.recorder.set_tags(
            {
                tags.DEVICE: device.description,
                tags.THREADS: device.threads,
                tags.JIT: json.dumps(stepper.uses_xla),
                tags.MICRO_BATCHES: stepper.micro_batches,
                tags.VALIDATION_FINGERPRINT: self.dataset.validation_fingerprint,
                **score_tags(self.task, progress),
            }
        )
        if not self.launch.is_trial:
            rows = ", ".join(f"{len(rows):,} {name}" for name, rows in self.splits.items())
            note(
                f"Training {self.recorder.name} on {device.description}{' with XLA' * stepper.uses_xla}: "
                f"{count_weights(self.task):,} weights; {rows} rows."
            )

    def _train(self, progress: Progress) -> None:
        config, launch, per_epoch = self.config, self.launch, self.batches.steps_per_epoch
        validation = Validation(
            task=self.task,
            score=(lambda: self._score("validation").scores) if self._is_validated else None,
            hooks=self.hooks,
            prune=self.prune,
            patience=config.trainer.patience,
            schedule=config.schedule,
            steps_per_epoch=per_epoch,
            recorder=self.recorder,
        )
        meter = Meter(self.ledger, progress, self.batches.ragged, launch.device.sample)
        self.watch.note_idle_gpus(launch.device.idle_gpus)
        with (
            self.watch,
            Feeder(self.batches, self.stepper, self.cadence) as feeder,
            Display(per_epoch, self.task.main_metric, silent=launch.is_trial) as display,
        ):
            loop = Loop(
                progress=progress,
                state=self.state,
                stepper=self.stepper,
                feeder=feeder,
                cadence=self.cadence,
                schedule=config.schedule,
                validation=validation,
                checkpoints=self.checkpoints,
                save_every_s=config.checkpoint.every_seconds,
                recorder=self.recorder,
                meter=meter,
                ledger=self.ledger,
                watch=self.watch,
                display=display,
                profiler=Profiler(config.trainer.profile_steps, self.recorder.files / "profile"),
                stop=launch.stop,
            )
            first_step = progress.step
            try:
                loop.run()
            except BaseException:
                with contextlib.suppress(OSError):
                    self.watch.save(self.recorder.files)
                raise
            findings = self.watch.save(self.recorder.files) if progress.step > first_step else []
        for finding in findings:
            warn(finding.message)

    def _score(self, split: str) -> Scored:
        batch_size, micro_batches = self.config.trainer.batch_size, self.stepper.micro_batches
        size = evaluation_batch_size(self.task.fields, batch_size, micro_batches)

        def batches() -> Iterator[Batch]:
            for batch in in_order(self.splits[split], size):
                self.launch.stop.raise_if_requested()
                yield batch

        assert self.scorer
        with self.state.random_state_kept():
            return self.scorer(batches())


@contextlib.contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError:
        raise RunFailed(
            "The device ran out of memory.\nRun the same command with a higher trainer.accumulate, such as "
            "trainer.accumulate=2: the run continues from its last checkpoint, with the same effective batch."
        ) from None
