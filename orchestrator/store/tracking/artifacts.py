"""A run's artifacts. On the same disk they are hard links to its files, so that nothing is stored twice."""

import contextlib
import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.compat.mlflow import artifact_repository, local_path
from orchestrator.errors import UserError
from orchestrator.files import UNFINISHED_SUFFIX, link_or_copy
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.store.tracking.store import RunInfo, Store

Stamp = list[int]  # a file's size and time


class Artifacts:
    def __init__(self, store: Store, uri: str) -> None:
        self._store = store
        self._uri = uri
        # An absolute path needs no import of MLflow.
        self.folder = Path(uri) if uri.startswith("/") else local_path(uri)

    def put(self, file: Path, name: str) -> None:
        if self.folder:
            link_or_copy(file, self.folder / name)
        else:
            self._repository().log_artifact(str(file), posixpath.dirname(name) or None)

    def remove(self, name: str) -> None:
        if self.folder:
            (self.folder / name).unlink(missing_ok=True)
        elif name in self.names(posixpath.dirname(name)):
            self._repository().delete_artifacts(name)

    def names(self, under: str = "") -> list[str]:
        """Return every file at or below `under`."""
        if self.folder:
            names = list(stamps(self.folder))
        else:
            names = list(self._walk(under))
            if under and not names:  # it may be a file
                names = list(self._walk(posixpath.dirname(under)))
        # A name comes from the server, and must not lead out of the folder that it is written to.
        inside = (name for name in names if not {"..", ""} & set(name.replace("\\", "/").split("/")))
        return [name for name in inside if not under or f"{name}/".startswith(f"{under}/")]

    def get(self, name: str, file: Path) -> None:
        if self.folder:
            link_or_copy(self.folder / name, file)
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(UNFINISHED_SUFFIX, ".", file.parent) as scratch:
            shutil.move(self._repository().download_artifacts(name, scratch), file)

    def _walk(self, under: str) -> Iterator[str]:
        for entry in self._repository().list_artifacts(under or None):
            if entry.path == under:
                continue
            if entry.is_dir:
                yield from self._walk(entry.path)
            else:
                yield entry.path

    def _repository(self) -> Any:
        return artifact_repository(self._uri, self._store.uri)


def fetch(store: Store, run: RunInfo, name: str) -> Path:
    """Return a local path, to read only, for one of the run's files or folders. Raises FileNotFoundError."""
    folder = RunFolder(store, run.id)
    if (folder.files / name).exists() and store.is_ours(run.tags):
        return folder.files / name
    artifacts = Artifacts(store, run.artifact_uri)
    if artifacts.folder:
        if (artifacts.folder / name).exists():
            return artifacts.folder / name
    else:
        downloads = folder.path / "downloads"
        with store.errors():
            names = artifacts.names(name)
            for found in names:
                # A checkpoint never changes.
                if not (found.endswith(".npz") and (downloads / found).exists()):
                    artifacts.get(found, downloads / found)
        if names:
            return downloads / name
    raise FileNotFoundError(f"Run {run.name} has no {name}.")


def fetch_required(store: Store, run: RunInfo, name: str) -> Path:
    try:
        return fetch(store, run, name)
    except FileNotFoundError:
        raise UserError(
            f"Run {run.name} has no {name}: it stopped before writing it, or orchestrator did not train it."
        ) from None


def stamps(folder: Path) -> dict[str, Stamp]:
    """Return the stamp of every finished file below `folder`."""
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [
            name for name in folders if not name.endswith(UNFINISHED_SUFFIX) and name != "__pycache__"
        ]
        for name in files:
            if not name.endswith(UNFINISHED_SUFFIX):
                with contextlib.suppress(FileNotFoundError):
                    file = Path(parent, name)
                    status = file.stat()
                    found[file.relative_to(folder).as_posix()] = [status.st_size, status.st_mtime_ns]
    return found
