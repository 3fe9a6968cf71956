"""Settings under `search.`: how a sweep chooses and places its trials. A single run ignores them."""

from dataclasses import dataclass

from orchestrator.config.checks import incidental, require_at_least, require_choice


@dataclass
class SearchSettings:
    kind: str = incidental("grid")
    trials: int | None = incidental(None)
    parallel: int | None = incidental(None)

    def __post_init__(self) -> None:
        require_choice("search.kind", self.kind, ("grid", "random", "tpe", "asha"))
        require_at_least("search.trials", self.trials, 1)
        require_at_least("search.parallel", self.parallel, 1)
