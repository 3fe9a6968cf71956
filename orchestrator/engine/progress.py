"""All of a run's state that is not in a variable."""

import math
from dataclasses import dataclass, field
from typing import Any

from orchestrator.errors import RunFailed

UNKNOWN_STEPS = 1 << 62  # the length of a training until its end is seen


@dataclass
class Progress:
    step: int = 0
    total_steps: int = 0
    reviewed_step: int = 0  # the evaluation and logging that were due up to here are done
    sums: dict[str, list[float]] = field(default_factory=dict)  # of the open logging window
    scores: dict[str, float] = field(default_factory=dict)  # of the last evaluation
    best_step: int | None = None
    best_scores: dict[str, float] = field(default_factory=dict)
    evaluations_since_best: int = 0
    plateau_wait: int = 0
    plateau_scale: float = 1.0
    base_rates: list[float] = field(default_factory=list)  # once a hook has set one
    hook_states: list[dict[str, Any]] = field(default_factory=list)
    callback_states: dict[str, Any] = field(default_factory=dict)
    stopped_by: str | None = None  # patience, hook, pruning or time
    examples: int = 0
    tokens: int = 0
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        return self.step >= self.total_steps or self.stopped_by is not None

    @property
    def means(self) -> dict[str, float]:
        """The loss and the metrics over the open logging window."""
        return {name: total / weight for name, (total, weight) in self.sums.items() if weight}

    def extend_to(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self.stopped_by = None
        self.evaluations_since_best = 0

    def take_scores(self, scores: dict[str, float], main_metric: str, higher_is_better: bool) -> bool:
        """Return whether they are the best so far. The lower loss breaks a tie."""
        sign = 1 if higher_is_better else -1

        def rank(of: dict[str, float]) -> tuple[float, float]:
            return sign * of[main_metric], -of.get("loss", 0.0)

        self.scores = scores
        is_best = math.isfinite(scores[main_metric]) and (
            self.best_step is None or rank(scores) > rank(self.best_scores)
        )
        if is_best:
            self.best_step = self.step
            self.best_scores = scores
            self.evaluations_since_best = self.plateau_wait = 0
        else:
            self.evaluations_since_best += 1
            self.plateau_wait += 1
        return is_best


class Diverged(RunFailed):
    def __init__(self, step: int, what: str) -> None:
        super().__init__(f"The {what} stopped being finite at step {step}.")
        self.step = step
        self.what = what
