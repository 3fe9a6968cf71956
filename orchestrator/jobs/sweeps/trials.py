"""What a sweep knows of each trial, how it ranks them, and what it asks of a search."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from orchestrator.config.placement import SearchSettings
from orchestrator.engine.objective import Objective, directed
from orchestrator.errors import UserError, did_you_mean
from orchestrator.jobs.sweeps.space import Choices

State = Literal["waiting", "running", "finished", "pruned", "failed"]


@dataclass
class TrialRecord:
    number: int
    choices: Choices
    state: State = "waiting"
    threads: int | None = None  # kept from its first start, since the count changes the results
    evaluations: list[tuple[int, float]] = field(default_factory=list)  # (step, score)
    pruned_at: int | None = None
    score: float | None = None
    steps: int = 0
    seconds: float = 0.0
    run_id: str | None = None
    error: str | None = None
    # Of a population's member:
    paused_at: int = 0  # the end of the last round that it has trained
    source: int | None = None  # the trial whose checkpoint it took
    since: int = 0  # that checkpoint's step

    @property
    def ended(self) -> bool:
        return self.state not in ("waiting", "running")

    def has_reported(self, step: int) -> bool:
        return bool(self.evaluations) and step <= self.evaluations[-1][0]

    def try_again(self) -> None:
        self.state = "waiting"
        self.error = None


class Search(Protocol):
    """The methods with a body suit a search that prunes none."""

    # Whether to propose only once a slot is free, so that the latest results inform the proposal.
    learns: bool = False

    def propose(self, number: int) -> Choices | None:
        """Return a config that no trial has had, or None when there is none left."""

    def score_of(self, evaluations: Sequence[tuple[int, float]], objective: Objective) -> float:
        return objective.best(score for _, score in evaluations)

    def should_prune(self, trial: TrialRecord, objective: Objective) -> bool:
        """Decide on a trial, once after each new entry in its evaluations."""
        return False

    def note_end(self, trial: TrialRecord, objective: Objective | None) -> None:
        return


def choose_objective(settings: SearchSettings, main: Objective, logged: Collection[str]) -> Objective:
    """Return the logged metric that the settings name, or else the trial's own."""
    name = settings.metric or main.metric
    if not settings.metric and name not in logged:
        name = "train/loss"
    metric = next((known for known in (name, f"val/{name}") if known in logged), None)
    if metric is None and not settings.metric:
        return main  # a script that logs nothing: its trials are run, and not ranked
    if metric is None:
        raise UserError(f"search.metric={name} is not a metric of these trials. {did_you_mean(name, logged)}")
    return directed(metric, settings.direction, main, "search.direction")


def ranked(trials: Iterable[TrialRecord], objective: Objective | None) -> list[TrialRecord]:
    """Sort the best first. Finished trials come before pruned ones, and failed ones come last."""
    return sorted(trials, key=lambda trial: _place(trial, objective))


def best_trial(trials: Iterable[TrialRecord], objective: Objective | None) -> TrialRecord | None:
    scored = (trial for trial in trials if trial.ended and trial.score is not None)
    return min(scored, key=lambda trial: _place(trial, objective), default=None)


def _place(trial: TrialRecord, objective: Objective | None) -> tuple[int, float, int]:
    loss = -objective.gain(trial.score) if objective and trial.score is not None else float("inf")
    return ("finished", "pruned", "running", "waiting", "failed").index(trial.state), loss, trial.number
