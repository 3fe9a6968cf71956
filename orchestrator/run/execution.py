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
from orchestrator.run.assembly import build_hooks, build_task, fresh_keras
from orchestrator.run.finishing import finish, score_tags
from orchestrator.run.launch import Launch
from orchestrator.run.numerics import Numerics
from orchestrator.run.result import RunResult
from orchestrator.run.starting_point import starting_point
from orchestrator.tasks.base import overrides
from orchestrator.terminal import note, warn
from orchestrator.tracking import tags
from orchestrator.training.cadence import Cadence, default_log_interval, total_steps
from orchestrator.training.checkpoints import Checkpoints
from orchestrator.training.display import Display
from orchestrator.training.evaluation import (
    Scored,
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
from orchestrator.training.validation import Validation

_EXAMPLE_ROWS = 2


class Execution:
    def __init__(self, launch: Launch, dataset: Dataset, prune: Pruner | None) -> None:
        self.launch, self.dataset, self.prune = launch, dataset, prune
        self.config, self.recorder, self.ledger = launch.config, launch.recorder, launch.ledger
        self.recorded = Numerics.read(self.recorder.files)
        self.checkpoints = Checkpoints(self.recorder.files, self.config.checkpoint.keep, self.recorder.sync)
        self.watch = RunWatch(self.ledger)

    def run(self) -> RunResult:
        with fresh_keras(self.config), contextlib.closing(self.checkpoints), _memory_errors():
            self._plan_batches()
            self._build()
            progress = starting_point(
                self.launch, self.task, self.state, self.checkpoints, self.cadence.total_steps
            )
            if (progress.step or self.config.init_from) and self.state.renew_constants():
                self._trace()
            self._export_graph()
            with self.ledger.phase("compile"):
                self._tune(progress)
            self._announce(progress)
            with self.ledger.phase("other"):
                self._train(progress)
                score = self._score if self.scorer else None
                return finish(self.launch, self.dataset, self.task, self.state, progress, score)

    def _plan_batches(self) -> None:
        config, trainer = self.config, self.config.trainer
        self.splits = with_negatives(self.dataset.splits, config.data.negatives)
        transform = import_object(config.data.batch_transform) if config.data.batch_transform else None
        self.batches = Batches(
            self.splits["train"], self.dataset.preprocessor.fields, trainer.batch_size, config.seed, transform
        )
        total = total_steps(trainer, self.batches.steps_per_epoch)
        if total < (trainer.max_steps or 0):
            note(
                f"trainer.epochs={trainer.epochs} ends this run at step {total}, before trainer.max_steps. "
                "To lift it: trainer.epochs=null"
            )
        self.cadence = Cadence(
            total_steps=total,
            log_every=trainer.log_every
            or (self.recorded.log_every if self.recorded else default_log_interval(total)),
            eval_every=trainer.eval_every or self.batches.steps_per_epoch,
            save_every=config.checkpoint.every_steps,
            marks=tuple(trainer.profile_steps or ()),
        )

    def _build(self) -> None:
        config, fields, strategy = self.config, self.dataset.preprocessor.fields, self.launch.device.strategy
        train = self.splits["train"]
        example = train.take(np.arange(min(_EXAMPLE_ROWS, len(train))))
        self.hooks = build_hooks(config)
        self.task = task = build_task(
            config, self.dataset.preprocessor, self.splits, as_tensors(example), strategy
        )
        if overrides(task, "after_evaluation"):
            self.hooks.insert(0, task.after_evaluation)
        first_batch = {name: values[0] for name, values in self.batches.take(0, 1).arrays.items()}
        capacity = block_capacity(first_batch, self.cadence, self.batches.steps_per_epoch)
        self.stepper = Stepper(
            task, strategy, batch_signature(first_batch, fields), config.seed, self.batches.size, capacity
        )
        self.stepper.micro_batches = config.trainer.accumulate or (
            self.recorded.micro_batches if self.recorded else 1
        )
        self.signature = batch_signature(example, fields)
        step = self._trace()
        self.watch.inspect_step(step)
        self.state = TrainingState(task, step)
        self.is_validated = bool(self.scorer) and "validation" in self.splits
        for key, is_set in (
            ("trainer.patience", config.trainer.patience),
            ("schedule=plateau", config.schedule.kind == "plateau"),
        ):
            if is_set and not self.is_validated:
                note(f"There is no validation, so {key} has no effect.")
        if names := stateful_random_ops(step):
            warn(
                f"the step uses stateful random ops ({', '.join(names)}), so this run cannot be repeated or "
                "resumed bit for bit.\n"
                "Use tf.random.stateless_* with the step's seed, or keras.random with a "
                "keras.random.SeedGenerator."
            )

    def _trace(self) -> Any:
        with self.ledger.phase("compile"):
            with self.launch.device.strategy.scope():
                step = self.stepper.trace_anew()
            self.scorer = trace_scorer(self.task, self.signature) if overrides(self.task, "measure") else None
        return step

    def _tune(self, progress: Progress) -> None:
        device, stepper, jit = self.launch.device, self.stepper, self.config.trainer.jit
        tuner = Tuner(stepper, self.state, self.batches, self.launch.stop)
        can_accumulate = not overrides(self.task, "train_step")
        if jit is True and not self.task.suits_xla:
            note(
                "This task's shapes depend on its data, and XLA would compile every step anew. The run goes "
                "without it."
            )
            tuner.fit_memory(can_accumulate, jit=False)
        elif jit != "auto":
            tuner.fit_memory(can_accumulate, bool(jit))
        elif self.recorded:
            tuner.fit_memory(can_accumulate, self.recorded.jit)
        elif self.task.suits_xla and tuner.may_repay_xla(progress.total_steps - progress.step):
            machine = Numerics.of(device, jit=False, micro_batches=1, log_every=0)
            tuner.choose_xla(self.launch.store.home / "tuning", repr(machine), can_accumulate)
        else:
            tuner.fit_memory(can_accumulate, jit=False)
        numerics = Numerics.of(device, stepper.uses_xla, stepper.micro_batches, self.cadence.log_every)
        if self.recorded and progress.step and (changes := numerics.changes_since(self.recorded)):
            warn(f"{self.recorder.name} goes on, but is no longer bit-exact: {changes}.")
            self.recorder.set_tags({tags.NOT_BIT_EXACT: f"from step {progress.step}: {changes}"})
        if numerics != self.recorded:
            numerics.write(self.recorder.files)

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
            weights = sum(
                int(np.prod(weight.shape)) for model in self.task.models.values() for weight in model.weights
            )
            note(
                f"Training {self.recorder.name} on {device.description}{' with XLA' * stepper.uses_xla}: "
                f"{weights:,} weights; {rows} rows."
            )

    def _train(self, progress: Progress) -> None:
        config, launch, per_epoch = self.config, self.launch, self.batches.steps_per_epoch
        score = (lambda: self._score("validation").scores) if self.is_validated else None
        validation = Validation(
            self.task,
            score,
            self.hooks,
            self.prune,
            config.trainer.patience,
            config.schedule,
            per_epoch,
            self.recorder,
        )
        meter = Meter(self.ledger, progress, self.batches.ragged, launch.device.sample)
        self.watch.note_idle_gpus(launch.device.idle_gpus)
        with (
            self.watch,
            Feeder(self.batches, self.stepper, self.cadence) as feeder,
            Display(per_epoch, self.task.main_metric, silent=launch.is_trial) as display,
        ):
            loop = Loop(
                progress,
                self.state,
                self.stepper,
                feeder,
                self.cadence,
                config.schedule,
                validation,
                self.checkpoints,
                config.checkpoint.every_seconds,
                self.recorder,
                meter,
                self.ledger,
                self.watch,
                display,
                Profiler(config.trainer.profile_steps, self.recorder.files / "profile"),
                launch.stop,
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
        def batches() -> Iterator[Batch]:
            size = evaluation_batch_size(
                self.task.fields, self.config.trainer.batch_size, self.stepper.micro_batches
            )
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
