"""The score of a script's run. It may come from the loop, from Keras's own, or from `orchestrator.log`."""

from collections.abc import Mapping
from typing import Any

from orchestrator.engine.callbacks.monitor import Monitor, score_tags, stored_name
from orchestrator.engine.callbacks.pruning import Pruner, Pruning
from orchestrator.engine.objective import Objective, directed
from orchestrator.engine.progress import UNKNOWN_STEPS, Progress
from orchestrator.errors import UserError, did_you_mean
from orchestrator.runs.open_run import OpenRun

_LOSS = Objective("train/loss", "min")


def logged_name(name: str) -> str:
    """Return the name under which a run records one of Keras's logs."""
    if name.startswith("val_"):
        return f"val/{name.removeprefix('val_')}"
    return f"train/{name}"


class ScriptScores:
    """Gives a script's scores to the callbacks `Monitor` and `Pruning`, over all its calls of `fit`.

    Which metric it follows shows only as the script logs: the one that suits `trainer.monitor` best, or else
    a loss, of validation if there is one.

    Attributes:
        metric: As it is logged. None until it has been.
        progress: Has the best scores, and `stopped_by` if the sweep has pruned the script for the last ones.

    Raises:
        UserError: Nothing tells whether a higher or a lower score is better.
    """

    def __init__(self, run: OpenRun, prune: Pruner | None) -> None:
        trainer = run.config.trainer
        self.metric: str | None = None
        self.progress = Progress(total_steps=UNKNOWN_STEPS)
        self._run = run
        self._prune = prune
        self._monitor = trainer.monitor
        self._wanted = directed(
            trainer.monitor or _LOSS.metric, trainer.direction, _LOSS, "trainer.direction"
        )

    @property
    def objective(self) -> Objective:
        return Objective(self.metric or self._wanted.metric, self._wanted.direction)

    def take(self, step: int, scores: Mapping[str, float], is_epoch: bool) -> None:
        self.progress.step = step
        self.progress.stopped_by = None  # a pruned script may still log as it unwinds
        if is_epoch or self._monitor:
            self._choose_metric(scores)
            if self.metric in scores:
                Monitor(self.objective, self._run.recorder).on_due(self.progress, dict(scores))
        # Not every epoch or log has the score that the sweep ranks by.
        ranked = self._run.config.search.metric or self.metric
        if self._prune and (ranked in scores or f"val/{ranked}" in scores):
            Pruning(self._prune, self.objective).on_due(self.progress, dict(scores))

    def forget_best(self) -> None:
        self.progress = Progress(self.progress.step, UNKNOWN_STEPS)

    def doubt(self, epoch_scores: Mapping[str, float]) -> str | None:
        """Return a warning if the monitored name is of a kind that this epoch has, and is not among them."""
        name = (self._monitor or "").replace("val_", "val/", 1)
        kind, separator, _ = name.partition("/")
        if self.metric or not separator or not any(each.startswith(f"{kind}/") for each in epoch_scores):
            return None
        return (
            f"warning: trainer.monitor={self._monitor} has not been logged, and the run will fail unless it "
            f"is later. {did_you_mean(name, epoch_scores)}"
        )

    def require_logged(self) -> None:
        if self._monitor and not self.metric:
            hint = did_you_mean(self._monitor, self._run.recorder.metrics.keys() - {self._monitor})
            raise UserError(
                f"trainer.monitor={self._monitor} was never logged by this script. {hint}\n"
                "Name a metric of its fit, or a value that it gives to orchestrator.log."
            )

    def tags(self) -> dict[str, Any]:
        return score_tags(self.objective, self.progress)

    def state(self) -> dict[str, Any]:
        best = None
        if self.progress.best_step is not None:
            best = self.progress.best_scores[stored_name(self.objective.metric)], self.progress.best_step
        return {"main_metric": self.metric, "best": best}

    def restore(self, state: Mapping[str, Any], best_scores: dict[str, float]) -> None:
        """Go back to `state`. `best_scores` are all those of the best step, whose loss breaks a tie."""
        self.metric = state["main_metric"]
        self.forget_best()
        if state["best"]:
            score, self.progress.best_step = state["best"]
            self.progress.best_scores = best_scores | {stored_name(self.objective.metric): score}

    def _choose_metric(self, scores: Mapping[str, float]) -> None:
        for names in self._preferences([*scores, self.metric or ""]):
            if self.metric in names:
                return
            if names:
                self.metric = min(names, key=len)
                self.forget_best()
                return

    def _preferences(self, names: list[str]) -> list[list[str]]:
        """Return the names that could be followed, in groups from the most suitable to the least."""
        if monitor := self._monitor:
            meanings = (monitor, f"val/{monitor}", logged_name(monitor))
            return [[name for name in names if name == meaning] for meaning in meanings]
        losses = [name for name in names if name.endswith("loss")]
        return [[name for name in losses if name.startswith("val/")], losses]
