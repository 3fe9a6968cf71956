"""What a finished run gives back, and whether the user has been given it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import store_at
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.store.tracking.store import RunInfo, Store


@dataclass(frozen=True)
class RunResult:
    id: str
    name: str
    metrics: dict[str, float]  # the last value of each
    steps: int
    main_metric: str  # as logged, such as val/accuracy
    higher_is_better: bool
    best_step: int | None  # the mean of folds has none
    best_score: float | None
    weights_sha256: str
    stopped_by: str | None  # patience, hook, pruning or time

    @classmethod
    def of(cls, run: RunInfo) -> Self:
        return cls.from_record(run.id, run.name, run.metrics, run.tags)

    @classmethod
    def from_record(
        cls, run_id: str, name: str, metrics: Mapping[str, float], run_tags: Mapping[str, Any]
    ) -> Self:
        """Read a result from a run's tags. One that has diverged has no steps and no weights."""
        best_step = run_tags.get(tags.BEST_STEP)
        best_score = run_tags.get(tags.BEST_SCORE)
        return cls(
            id=run_id,
            name=name,
            metrics=dict(metrics),
            steps=int(run_tags.get(tags.STEPS, 0)),
            main_metric=run_tags.get(tags.MAIN_METRIC, ""),
            higher_is_better=run_tags.get(tags.DIRECTION) == "maximize",
            best_step=None if best_step is None else int(best_step),
            best_score=None if best_score is None else float(best_score),
            weights_sha256=run_tags.get(tags.WEIGHTS_SHA256, ""),
            stopped_by=run_tags.get(tags.STOPPED_EARLY),
        )


def can_continue(store: Store, run: RunInfo) -> bool:
    """Return whether the run is ours, and unfinished or cut off before its command gave the result."""
    is_cut_off = tags.DIVERGED not in run.tags and RunFolder(store, run.id).is_unreported
    return (is_cut_off or not run.has_ended) and store.is_ours(run.tags)


def mark_reported(result: RunResult, tracking_uri: str | None) -> RunResult:
    """Record that the user has the result. From then on, the same command starts a new run."""
    RunFolder(store_at(tracking_uri), result.id).mark_reported()
    return result
