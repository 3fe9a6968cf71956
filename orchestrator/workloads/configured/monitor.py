"""The metric that a config's run follows."""

from collections.abc import Sequence

from orchestrator.config.training import TrainerSettings
from orchestrator.engine.callbacks.monitor import not_logged
from orchestrator.engine.objective import Objective, directed
from orchestrator.errors import UserError, did_you_mean
from orchestrator.tasks.base import Task


def run_objective(trainer: TrainerSettings, task: Task, scores: Sequence[str], has_hooks: bool) -> Objective:
    """Return the metric that `trainer.monitor` names, or else the task's own.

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
