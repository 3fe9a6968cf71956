"""A diagnosis, and the file that keeps it with a run."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from orchestrator.files import read_versioned, write_versioned

FILE_NAME = "diagnosis.json"
FORMAT = 1


@dataclass(frozen=True)
class Finding:
    kind: str
    # What was measured, and on a second line what to do.
    message: str
    # Of the time that is left after start-up and the first compilation.
    share: float
    file: str | None = None
    line: int | None = None
    function: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    # Wall time by phase, adding up to the whole.
    seconds: dict[str, float]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


def write_diagnosis(folder: Path, diagnosis: Diagnosis) -> None:
    write_versioned(folder / FILE_NAME, FORMAT, diagnosis.as_dict())


def read_diagnosis(path: Path) -> Diagnosis:
    content = read_versioned(path, FORMAT)
    return Diagnosis([Finding(**finding) for finding in content["findings"]], content["seconds"])
