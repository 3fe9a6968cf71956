"""What a sweep knows of one trial."""

from dataclasses import dataclass, field
from typing import Literal

from orchestrator.sweeps.space import Choices

State = Literal["waiting", "running", "finished", "pruned", "failed"]


@dataclass
class TrialRecord:
    number: int
    choices: Choices
    state: State = "waiting"
    threads: int | None = None  # kept from its first start, since they change the bits
    evaluations: list[tuple[int, float]] = field(default_factory=list)  # (step, score)
    pruned_at: int | None = None
    score: float | None = None
    steps: int = 0
    seconds: float = 0.0
    run_id: str | None = None
    error: str | None = None

    @property
    def ended(self) -> bool:
        return self.state not in ("waiting", "running")
