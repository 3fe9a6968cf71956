"""The metric that a run follows, and the callbacks that score it."""

from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.config.training import TrainerSettings
from orchestrator.data.batches import Batches
from orchestrator.engine.callbacks.hooks import Hook, Hooks
from orchestrator.engine.callbacks.validation import Monitor, Validation, best_score, not_logged
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.objective import Objective, directed
from orchestrator.engine.progress import Progress
from orchestrator.errors import UserError, did_you_mean
from orchestrator.runs.open_run import OpenRun
from orchestrator.store.tracking import tags
from orchestrator.tasks.base import Task


def run_objective(trainer: TrainerSettings, task: Task, scores: Sequence[str], has_hooks: bool) -> Objective:
    """The metric that `trainer.monitor` names, or else the task's own.

    Args:
        scores: The names that validation logs, such as val/loss. Empty for a run without validation.
        has_hooks: Whether the user's code may log other names, which only the first evaluation shows.

    Raises:
        UserError: For a metric that cannot be logged, or whose direction is unknown.
    """
    main = Objective.of(f"val/{task.main_metric}", task.higher_is_better)
    metric = trainer.monitor or main.metric
    if f"val/{metric}" in scores:
        metric = f"val/{metric}"
    if not trainer.monitor and scores and metric not in scores:
        hint = did_you_mean(task.main_metric, [name.removeprefix("val/") for name in scores])
        raise UserError(f"The task's main_metric is {task.main_metric}, which it does not measure. {hint}")
    if trainer.monitor and metric not in scores and not (has_hooks or metric.startswith("train/")):
        if not scores:
            raise UserError(
                f"trainer.monitor={metric} is never logged, because this run has no validation.\n"
                "Set data.validation_fraction above 0, or pass trainer.monitor=train/loss."
            )
        raise not_logged(metric, [*scores, "train/loss"])
    return directed(metric, trainer.direction, main, "trainer.direction")


def evaluation_callbacks(
    run: OpenRun,
    task: Task,
    batches: Batches,
    rates: LearningRates,
    validate: Callable[[], dict[str, float]] | None,
    scores: list[str],
    hooks: list[Hook],
    objective: Objective,
    every: int,
    variables: list[Any],
) -> list[Any]:
    """The callbacks that give scores, with the monitor right after the one that gives its metric."""
    record, ledger, trainer = run.recorder, run.cadence.ledger, run.config.trainer
    calls = hooks and Hooks(every, hooks, task, batches.steps_per_epoch, record, ledger, rates, variables)
    monitor = (validate or trainer.monitor) and Monitor(every, objective, trainer.patience, rates, record)
    rest = [monitor, calls] if objective.metric in scores else [calls, monitor]
    return [validate and Validation(every, validate, record, ledger), *rest]


def score_tags(objective: Objective, progress: Progress) -> dict[str, Any]:
    return {
        tags.MAIN_METRIC: objective.metric,
        tags.DIRECTION: "maximize" if objective.higher_is_better else "minimize",
        tags.BEST_STEP: progress.best_step,
        tags.BEST_SCORE: best_score(progress, objective),
    }
