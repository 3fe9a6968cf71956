"""Train a config's run, and record how it ended."""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from orchestrator.analysis.bfloat16 import bfloat16_hint
from orchestrator.data.dataset import Dataset
from orchestrator.engine.build import fresh_keras
from orchestrator.engine.callbacks.base import Callback
from orchestrator.engine.callbacks.display import Display
from orchestrator.engine.callbacks.hooks import Hooks
from orchestrator.engine.callbacks.monitor import Monitor, score_tags
from orchestrator.engine.callbacks.pruning import Pruner, Pruning
from orchestrator.engine.callbacks.validation import Validation
from orchestrator.engine.sharding.readers import DrawnBatches
from orchestrator.engine.stepper import StepPlan
from orchestrator.errors import RunFailed
from orchestrator.files import write_atomically
from orchestrator.inference.graph import export_graph
from orchestrator.inference.mlflow_model import write_model
from orchestrator.inference.model_files import GRAPH
from orchestrator.reports.pictures import draw
from orchestrator.runs.arithmetic import UNORDERED_SUMS, has_sums_that_vary
from orchestrator.runs.numerics import Numerics
from orchestrator.runs.open_run import OpenRun
from orchestrator.runs.result import RunResult
from orchestrator.runtime.devices.memory import is_out_of_memory
from orchestrator.store.checkpoints.folder import Checkpoints, file_name
from orchestrator.store.tracking import tags
from orchestrator.tasks.base import count_weights
from orchestrator.terminal import note, warn
from orchestrator.workloads.configured.assembly import Assembly
from orchestrator.workloads.configured.held_out import write_held_out
from orchestrator.workloads.configured.postmortem import TaskReplaySource, divergence_explained
from orchestrator.workloads.configured.presets import preset_tags
from orchestrator.workloads.configured.reading import reading_tags
from orchestrator.workloads.configured.scoring import SplitScorer
from orchestrator.workloads.step_plan import choose_plan
from orchestrator.workloads.training import Training


def execute(run: OpenRun, dataset: Dataset, prune: Pruner | None = None) -> RunResult:
    """Train the run's config to its end, from wherever it has got to."""
    recorder = run.recorder
    ledger = run.cadence.ledger
    checkpoints = Checkpoints(recorder.files, run.config.checkpoint.keep, recorder.sync)
    with fresh_keras(run.config), contextlib.closing(checkpoints), _memory_explained():
        with run.checking():
            parts = Assembly(run, dataset, checkpoints)
        progress = parts.progress
        saver = parts.saver
        run.note_continuation(progress.step, f" of {parts.total_steps}")
        if not (recorder.files / GRAPH).exists():
            export_graph(
                parts.task, parts.stored_scorer, parts.signature, saver.state, recorder.files / GRAPH
            )

        with ledger.phase("compile"):
            plan = parts.stepper.plan = _plan(run, parts)
        numerics = Numerics.of(run.device, plan, parts.log_every, run.team)
        numerics.record(recorder, run.recorded, progress.step, run.changes, run.is_resumed)
        _announce(run, parts, dataset)

        scorer = None
        if parts.scorer:
            scorer = SplitScorer(run, parts.task, parts.scorer, saver.state, plan.micro_batches)
            saver.add("evaluation_batch_size", scorer, progress)
        # Divided steps are replayed whole, in this process.
        course = TaskReplaySource(saver, parts.stepper, run.config, parts.task, parts.batches, dataset)
        training = Training(
            run,
            parts.divided or parts.stepper,
            DrawnBatches(parts.batches) if parts.divided else parts.batches,
            saver,
            [course, *_evaluation_callbacks(run, parts, scorer, prune)],
            parts.rates,
            parts.log_every,
            parts.batches.ragged,
            parts.stepper.traced_step(),
        )
        with ledger.phase("other"), divergence_explained(run, course):
            training.train(progress)
            return _finish(run, parts, dataset, scorer)


def store_model(run: OpenRun, dataset: Dataset, checkpoint: Path) -> None:
    """Store the run's model with the weights of this checkpoint, and a fold's held-out predictions."""
    recorder = run.recorder
    with run.cadence.ledger.phase("saving"):
        write_model(recorder.files, checkpoint, recorder.id)
    if run.config.data.folds:
        with run.cadence.ledger.phase("evaluation"):
            write_held_out(recorder.files, dataset)


def _plan(run: OpenRun, parts: Assembly) -> StepPlan:
    step = parts.stepper.traced_step()
    state = parts.saver.state
    steps_left = parts.total_steps - parts.progress.step
    if not run.team and has_sums_that_vary(step):
        warn(
            f"{UNORDERED_SUMS}, so this run cannot be repeated or resumed bit for bit.\n"
            "In a new process and with trainer.fast_paths=false it can."
        )
    gives_hints = not (run.is_trial or run.earlier or run.team)
    if gives_hints and (hint := bfloat16_hint(step, steps_left, "trainer.precision=mixed_bfloat16")):
        note(hint)
    machine = Numerics.of(run.device, StepPlan(), log_every=0)
    return choose_plan(
        run,
        parts.stepper,
        state,
        parts.batches,
        settled_xla=run.recorded.jit if run.recorded else None,
        steps=steps_left / parts.batches.shape_count() ** 2,
        circumstances=(parts.batches.size, repr(machine)),
        # A recorded plan has worked on a CPU before, and a rehearsal would write a large state to disk.
        tests_memory=not (state.is_large and run.recorded and not run.device.cards),
    )


def _announce(run: OpenRun, parts: Assembly, dataset: Dataset) -> None:
    config = run.config
    run.recorder.set_tags(
        score_tags(parts.objective, parts.progress)
        | reading_tags(dataset)
        | {tags.SCALING: json.dumps(parts.task.scaling())}
        | preset_tags(dataset.preprocessor.preset)
    )
    if not (config.trainer.monitor or parts.score_names):
        if config.trainer.patience:
            note("There is no validation, so trainer.patience has no effect.")
        if config.schedule.kind == "plateau":
            note("There is no validation, so schedule=plateau has no effect.")
    if run.is_trial:
        return
    where = run.device.description
    if parts.stepper.plan.xla:
        where += " with XLA"
    rows = ", ".join(f"{len(rows):,} {name}" for name, rows in parts.splits.items())
    note(f"Training {run.recorder.name} on {where}: {count_weights(parts.task):,} weights; {rows} rows.")


def _evaluation_callbacks(
    run: OpenRun, parts: Assembly, scorer: SplitScorer | None, prune: Pruner | None
) -> list[Callback]:
    """List validation and what follows it. The monitor comes right after whichever gives its metric."""
    record = run.recorder
    ledger = run.cadence.ledger
    trainer = run.config.trainer
    objective = parts.objective
    epoch_steps = parts.batches.steps_per_epoch
    validate = None
    if scorer and parts.score_names:
        validate = functools.partial(scorer.score, parts.splits["validation"], calibrates=True)
    callbacks: list[Callback] = [Validation(parts.eval_every, validate, record, ledger)]
    if parts.hooks:
        variables = list(parts.saver.state.all_variables())
        callbacks.append(Hooks(parts.hooks, parts.task, epoch_steps, record, ledger, parts.rates, variables))
    monitor = Monitor(objective, record, trainer.patience, parts.rates.lower_on_plateau)
    if objective.metric in parts.score_names:
        callbacks.insert(1, monitor)
    elif trainer.monitor:
        callbacks.append(monitor)
    if prune:
        callbacks.append(Pruning(prune, objective))
    if not run.is_trial:
        callbacks.append(Display(epoch_steps, objective.metric))
    return callbacks


def _finish(run: OpenRun, parts: Assembly, dataset: Dataset, scorer: SplitScorer | None) -> RunResult:
    """Score the best weights and store the model. This is safe to do again, after a kill in the middle."""
    recorder = run.recorder
    progress = parts.progress
    state = parts.saver.state
    ending = score_tags(parts.objective, progress)
    ending[tags.WEIGHTS_SHA256] = state.weights_sha256()  # of the last step
    best = recorder.files / file_name(progress.best_step or progress.step)
    split = next((name for name in ("test", "validation") if name in parts.splits), None)
    if scorer and split:
        with run.cadence.ledger.phase("evaluation"):
            if progress.best_step not in (None, progress.step):
                state.restore_from(best, ("model", "other"))
            scored = scorer.score(parts.splits[split])
            for name, content in draw(scored.rows, dataset.preprocessor).items():
                write_atomically(recorder.files / name, content)
        if split == "test":
            scores = {f"test/{name}": value for name, value in scored.scores.items()}
            recorder.log_metrics(progress.step, scores)
    store_model(run, dataset, best)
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
