"""Settings under `search.`: how a sweep chooses and places its trials."""

from dataclasses import dataclass

from orchestrator.config.checks import incidental, require_at_least, require_choice


@dataclass
class SearchSettings:
    kind: str = incidental("grid")
    trials: int | None = incidental(None)
    parallel: int | None = incidental(None)
    metric: str | None = incidental(None)
    direction: str | None = incidental(None)
    seed: int = incidental(0)
    grace: int = incidental(1)
    reduction: int = incidental(4)
    retries: int = incidental(3)
    retry_failed: bool = incidental(False)

    def __post_init__(self) -> None:
        require_choice("search.kind", self.kind, ("grid", "random", "tpe", "asha"))
        require_choice("search.direction", self.direction or "max", ("min", "max"))
        lowest = {"trials": 1, "parallel": 1, "seed": 0, "grace": 1, "reduction": 2, "retries": 0}
        for key, value in lowest.items():
            require_at_least(f"search.{key}", getattr(self, key), value)
