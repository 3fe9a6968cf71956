"""Build the engine's objects from an open run and its data, train, and record how it ended."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.analysis.watch import RunWatch
from orchestrator.config.user_code import import_object
from orchestrator.data.batches import Batches
from orchestrator.data.dataset import Dataset
from orchestrator.data.fields import Rows
from orchestrator.data.negatives import with_negatives
from orchestrator.engine.build import build_hooks, build_task, fresh_keras
from orchestrator.engine.callbacks.base import Callback
from orchestrator.engine.callbacks.display import Display
from orchestrator.engine.callbacks.meter import Meter, default_log_interval
from orchestrator.engine.callbacks.profiler import Profiler, SlowdownWatch
from orchestrator.engine.callbacks.pruning import Pruner, Pruning
from orchestrator.engine.evaluation import (
    Scored,
    Scorer,
    as_tensors,
    batch_signature,
    evaluation_batch_size,
    trace_scorer,
)
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.loop import Loop
from orchestrator.engine.objective import Objective
from orchestrator.engine.progress import Progress
from orchestrator.engine.sharding.readers import DrawnBatches
from orchestrator.engine.sharding.stepper import DividedScorer
from orchestrator.engine.state import Saver, TrainingState
from orchestrator.engine.stepper import StepPlan, TaskStepper, block_capacity
from orchestrator.engine.tuning import rough_step_seconds
from orchestrator.errors import RunFailed
from orchestrator.files import write_atomically
from orchestrator.inference.graph import export_graph
from orchestrator.inference.mlflow_model import write_model
from orchestrator.inference.model_files import GRAPH
from orchestrator.reports.pictures import draw
from orchestrator.runs.numerics import Numerics
from orchestrator.runs.open_run import OpenRun
from orchestrator.runs.result import RunResult
from orchestrator.runtime.devices.memory import is_out_of_memory
from orchestrator.store.checkpoints.folder import Checkpoints, file_name
from orchestrator.store.tracking import tags
from orchestrator.tasks.base import Task, count_weights, overrides
from orchestrator.terminal import note
from orchestrator.workloads.configured.encoder_passes import EncoderPasses
from orchestrator.workloads.configured.held_out import write_held_out
from orchestrator.workloads.configured.monitor import evaluation_callbacks, run_objective, score_tags
from orchestrator.workloads.configured.postmortem import TaskCourse, divergence_explained
from orchestrator.workloads.configured.presets import preset_tags
from orchestrator.workloads.configured.reading import reading_tags
from orchestrator.workloads.configured.restore import starting_point
from orchestrator.workloads.configured.stepping import check_own_step, divided_stepper, tuned_stepper

_EXAMPLE_ROWS = 2
Score = Callable[..., Scored]


def execute(run: OpenRun, dataset: Dataset, prune: Pruner | None = None) -> RunResult:
    """Train the run's config to its end, from wherever it has got to."""
    config, recorder, ledger = run.config, run.recorder, run.cadence.ledger
    trainer, fields = config.trainer, dataset.preprocessor.fields
    checkpoints = Checkpoints(recorder.files, config.checkpoint.keep, recorder.sync)
    with fresh_keras(config), contextlib.closing(checkpoints), _memory_explained():
        with run.checking():
            splits = with_negatives(dataset.splits, config.data.negatives)
            transform = import_object(config.data.batch_transform) if config.data.batch_transform else None
            example = splits["train"].take(np.arange(min(_EXAMPLE_ROWS, len(splits["train"]))))
            hooks = build_hooks(config)
            strategy = run.device.strategy
            task = build_task(config, dataset.preprocessor, splits, as_tensors(example), strategy)
            hooks = [task.after_evaluation, *hooks] if overrides(task, "after_evaluation") else hooks

            passes = EncoderPasses(run, task, dataset, splits)
            batches = Batches(
                passes.blank_splits()["train"], fields, trainer.batch_size, config.seed, transform
            )
            total_steps, log_every, eval_every = _intervals(run, task, batches)
            rates = LearningRates(task.optimizers.values(), config.schedule)
            batches.require_repeatable_transform()
            # A batch transform may give the steps other shapes than evaluation sees.
            batch = {name: values[0] for name, values in batches.take(0, 1).arrays.items()}
            capacity = block_capacity(batch, batches.steps_per_epoch, log_every, eval_every)
            whole = TaskStepper(
                task,
                batch_signature(batch, fields),
                rates,
                batches.size,
                capacity,
                config.seed,
                strategy,
                trainer.fast_paths,
            )
            micro_batches = trainer.accumulate or (run.recorded.micro_batches if run.recorded else 1)
            whole = whole.with_plan(StepPlan(micro_batches=micro_batches))
            with ledger.phase("compile"):
                step = whole.trace_step()
            saver = Saver(TrainingState.of_task(task, step), checkpoints)
            with ledger.phase("compile"):
                check_own_step(run, task, whole, saver.state, batch)
            progress = starting_point(run, task, saver, total_steps)
            with ledger.phase("compile"):
                if (progress.step or config.init_from) and saver.state.renew_constants():
                    step = whole.trace_step()
                signature = batch_signature(example, fields)
                scorer = trace_scorer(task, signature) if overrides(task, "measure") else None
            scores = [f"val/{name}" for name in scorer.names] if scorer and "validation" in splits else []
            objective = run_objective(trainer, task, scores, bool(hooks))
            splits = passes.splits()
            batches = Batches(splits["train"], fields, trainer.batch_size, config.seed, transform)
            stored_scorer, divided = scorer, None
            with ledger.phase("compile"):
                if passes.encodes_rows:
                    scorer = trace_scorer(task, batch_signature(batch, fields))
                if run.team:
                    divided = divided_stepper(run, run.team, task, whole, batches, rates, eval_every)
                    scorer = scorer and DividedScorer.of(scorer, run.team)
        run.note_continuation(progress.step, f" of {total_steps}")

        if not (recorder.files / GRAPH).exists():
            export_graph(task, stored_scorer, signature, saver.state, recorder.files / GRAPH)
        with ledger.phase("compile"):
            stepper = divided or tuned_stepper(run, task, whole, step, saver.state, batches, progress)
        numerics = Numerics.of(run.device, stepper.plan, log_every, run.team)
        numerics.record(recorder, run.recorded, progress.step, run.changes)
        run.recorder.set_tags(score_tags(objective, progress))
        _announce(run, task, stepper.plan, dataset, splits)

        score = functools.partial(_score, run, scorer, saver.state, task, stepper.plan) if scorer else None
        validate = (lambda: score(splits["validation"], calibrates=True).scores) if score and scores else None
        variables = list(saver.state.all_variables())
        evaluation = evaluation_callbacks(
            run, task, batches, rates, validate, scores, hooks, objective, eval_every, variables
        )
        callbacks = _callbacks(run, batches, step, rates, evaluation, objective, prune, log_every, eval_every)
        # Divided steps are replayed whole, in this process.
        course = TaskCourse(saver, whole if divided else stepper, run.config, task, batches, dataset)
        source = DrawnBatches(batches) if divided else batches
        with ledger.phase("other"), divergence_explained(run, course):
            Loop(stepper, source, run.cadence, saver, [course, *callbacks]).run(progress)
            return _finish(run, objective, saver.state, progress, dataset, splits, score)


def _intervals(run: OpenRun, task: Task, batches: Batches) -> tuple[int, int, int]:
    """The steps in all, between log points and between evaluations."""
    trainer = run.config.trainer
    total = trainer.total_steps(batches.steps_per_epoch)
    if total < (trainer.max_steps or 0):
        note(
            f"trainer.epochs={trainer.epochs} ends this run at step {total}, before trainer.max_steps. "
            "To lift it: trainer.epochs=null"
        )
    eval_every = trainer.evaluation_interval(batches.steps_per_epoch)
    if (trainer.monitor or "").startswith("train/") and not trainer.log_every:
        return total, eval_every, eval_every  # so that the metric is the mean since the last evaluation
    # A run that is extended keeps the logging interval that its first length gave it.
    log_every = trainer.log_every or (run.recorded and run.recorded.log_every)
    log_every = log_every or default_log_interval(
        total, rough_step_seconds(count_weights(task), batches.size)
    )
    return total, log_every, eval_every


def _announce(
    run: OpenRun,
    task: Task,
    plan: StepPlan,
    dataset: Dataset,
    splits: Mapping[str, Rows],
) -> None:
    run.recorder.set_tags(reading_tags(dataset))
    run.recorder.set_tags(
        {tags.SCALING: json.dumps(task.scaling())} | preset_tags(dataset.preprocessor.preset)
    )
    if not (run.config.trainer.monitor or (overrides(task, "measure") and "validation" in splits)):
        if run.config.trainer.patience:
            note("There is no validation, so trainer.patience has no effect.")
        if run.config.schedule.kind == "plateau":
            note("There is no validation, so schedule=plateau has no effect.")
    if not run.is_trial:
        rows = ", ".join(f"{len(rows):,} {name}" for name, rows in splits.items())
        note(
            f"Training {run.recorder.name} on {run.device.description}{' with XLA' * plan.xla}: "
            f"{count_weights(task):,} weights; {rows} rows."
        )


def _callbacks(
    run: OpenRun,
    batches: Batches,
    step: Any,
    rates: LearningRates,
    evaluation: list[Any],
    objective: Objective,
    prune: Pruner | None,
    log_every: int,
    eval_every: int,
) -> list[Callback]:
    """In the order that they run. A new callback is registered here."""
    record, ledger, trainer = run.recorder, run.cadence.ledger, run.config.trainer
    callbacks = [
        SlowdownWatch(RunWatch(ledger, step, run.device.idle_gpus), record.files),
        *evaluation,
        prune and Pruning(eval_every, prune, objective.metric, objective.higher_is_better),
        not run.is_trial and Display(eval_every, batches.steps_per_epoch, objective.metric),
        Meter(log_every, record, ledger, run.device.sample, rates.last, batches.ragged),
        trainer.profile_steps and Profiler(range(*trainer.profile_steps), record.files / "profile"),
    ]
    return [callback for callback in callbacks if isinstance(callback, Callback)]


def _score(
    run: OpenRun,
    scorer: Scorer,
    state: TrainingState,
    task: Task,
    plan: StepPlan,
    rows: Rows,
    calibrates: bool = False,
) -> Scored:
    def results() -> Iterator[Mapping]:
        size = evaluation_batch_size(task.fields, run.config.trainer.batch_size, plan.micro_batches)
        for result in scorer.results(rows, size):
            run.cadence.stop.raise_if_requested()
            yield result

    with state.random_state_kept():
        means, per_row = scorer.gathered(results())
    if calibrates:
        task.calibrate(per_row)
    with state.random_state_kept():
        return scorer.scored(means, per_row)


def _finish(
    run: OpenRun,
    objective: Objective,
    state: TrainingState,
    progress: Progress,
    dataset: Dataset,
    splits: Mapping[str, Rows],
    score: Score | None,
) -> RunResult:
    """Score the best weights and store the model. This is safe to do again, after a kill in the middle."""
    recorder, ledger = run.recorder, run.cadence.ledger
    ending = score_tags(objective, progress) | {
        tags.WEIGHTS_SHA256: state.weights_sha256()
    }  # of the last step
    best = recorder.files / file_name(progress.best_step or progress.step)
    split = next((name for name in ("test", "validation") if name in splits), None)
    if score and split:
        with ledger.phase("evaluation"):
            if progress.best_step not in (None, progress.step):
                state.restore_from(best, ("model", "other"))
            scored = score(splits[split])
            for name, content in draw(scored.rows, dataset.preprocessor).items():
                write_atomically(recorder.files / name, content)
        if split == "test":
            recorder.log_metrics(
                progress.step, {f"test/{name}": value for name, value in scored.scores.items()}
            )
    with ledger.phase("saving"):
        write_model(recorder.files, best, recorder.id)
    if run.config.data.folds:
        with ledger.phase("evaluation"):
            write_held_out(recorder.files, dataset)
    return run.finish(progress, ending)


@contextlib.contextmanager
def _memory_explained() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        if not is_out_of_memory(error):
            raise
        raise RunFailed(
            "The device ran out of memory.\nRun the same command with a higher trainer.accumulate, such as "
            "trainer.accumulate=2: the run continues from its last checkpoint, with the same effective batch."
        ) from None
