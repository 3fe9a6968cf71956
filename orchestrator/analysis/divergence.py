"""The finding of a post-mortem. It has a file of its own, because the time's diagnosis is written anew."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.analysis.findings import Finding
from orchestrator.files import read_versioned, write_versioned

DIVERGENCE_FILE = "divergence.json"
FORMAT = 1
KIND = "not_finite"


@dataclass(frozen=True)
class Divergence(Finding):
    """Why a run's loss stopped being finite. `file`, `line` and `function` are those of the user's code.

    Attributes:
        rows: The rows to blame. Each has `file` and `line`, and a row of arrays has `index` too.
        values: For each of `rows`, the offending values by their column.
    """

    step: int = 0
    cause: str = "unknown"
    layer: str | None = None
    rows: list[dict[str, Any]] = field(default_factory=list)
    values: list[dict[str, str]] = field(default_factory=list)

    @property
    def may_be_the_rate(self) -> bool:
        return self.cause in ("learning_rate", "unknown", "not_repeated")


def write_divergence(folder: Path, finding: Divergence) -> None:
    write_versioned(folder / DIVERGENCE_FILE, FORMAT, asdict(finding))


def read_divergence(path: Path) -> Divergence:
    return Divergence(**read_versioned(path, FORMAT))
