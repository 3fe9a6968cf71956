"""What a finished run gives back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from orchestrator.store.tracking import tags


@dataclass(frozen=True)
class RunResult:
    id: str
    name: str
    metrics: dict[str, float]  # the last value of each
    steps: int
    main_metric: str  # as logged, such as val/accuracy
    higher_is_better: bool
    best_step: int | None
    best_score: float | None
    weights_sha256: str
    stopped_by: str | None  # patience, hook, pruning or time

    @classmethod
    def from_record(
        cls, run_id: str, name: str, metrics: Mapping[str, float], run_tags: Mapping[str, Any]
    ) -> Self:
        is_scored = run_tags.get(tags.BEST_STEP) is not None
        has_score = run_tags.get(tags.BEST_SCORE) is not None  # the mean of folds has no step
        return cls(
            id=run_id,
            name=name,
            metrics=dict(metrics),
            steps=int(run_tags[tags.STEPS]),
            main_metric=run_tags[tags.MAIN_METRIC],
            higher_is_better=run_tags[tags.DIRECTION] == "maximize",
            best_step=int(run_tags[tags.BEST_STEP]) if is_scored else None,
            best_score=float(run_tags[tags.BEST_SCORE]) if has_score else None,
            weights_sha256=run_tags[tags.WEIGHTS_SHA256],
            stopped_by=run_tags.get(tags.STOPPED_EARLY),
        )
