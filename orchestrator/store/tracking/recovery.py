"""Put a run on a drive in order, after its machine may have vanished before all had been uploaded.

There the journal has two more kinds of entry: `created` is what MLflow was given to create the run, and
`files` has the size of each file at a moment when the run was at rest.
"""

import contextlib
from dataclasses import asdict, dataclass
from pathlib import Path

from orchestrator.errors import refuse_newer_format
from orchestrator.files import link_or_copy, write_versioned
from orchestrator.store.tracking import delivery
from orchestrator.store.tracking.artifacts import stamps
from orchestrator.store.tracking.journal import Entry, Journal, last_status
from orchestrator.store.tracking.run_folder import RunFolder

FORMAT = 1


@dataclass(frozen=True)
class Creation:
    """All that is needed to create a run again under its id."""

    store: str
    experiment: str
    name: str
    start_ms: int
    artifacts: str  # relative to the store's `mlruns/`
    tags: dict[str, str]


def record_creation(folder: RunFolder, creation: Creation) -> None:
    folder.path.mkdir(parents=True, exist_ok=True)
    _append(folder, created={"format": FORMAT, **asdict(creation)})


def creation_in(entries: list[Entry]) -> Creation | None:
    for entry in entries:
        if created := entry.get("created"):
            fields = dict(created)
            refuse_newer_format(f"Run {fields['name']}", fields.pop("format"), FORMAT)
            return Creation(**fields)
    return None


def record_files(folder: RunFolder) -> None:
    _append(folder, files={name: size for name, (size, _) in stamps(folder.files).items()})


def lost_files(folder: RunFolder, entries: list[Entry], artifacts: Path | None) -> list[str]:
    """Return the files of a finished run that have not arrived, after taking what the artifacts have."""
    status = last_status(entries)
    if not status or status["status"] != "FINISHED":
        return []
    lost = []
    for name, size in entries[-1].get("files", {}).items():
        if _size(folder.files / name) == size:
            continue
        if artifacts and _size(artifacts / name) == size:
            link_or_copy(artifacts / name, folder.files / name)
        else:
            lost.append(name)
    return lost


def mark_unfinished(folder: RunFolder) -> None:
    _append(folder, status="KILLED")


def deliver_again(folder: RunFolder, offset: int) -> None:
    """Have the next delivery send the journal from `offset` on, and all the files."""
    write_versioned(folder.delivered, delivery.FORMAT, {"offset": offset, "files": {}})
    folder.mark_pending()


def _append(folder: RunFolder, **entry: object) -> None:
    with contextlib.closing(Journal(folder.journal)) as journal:
        journal.append(**entry)
        journal.sync()


def _size(file: Path) -> int | None:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return None
