"""Write one run: to its journal and folder at once, and to MLflow in the background."""

import contextlib
import getpass
import shutil
import socket
import time
from collections.abc import Mapping
from typing import Any, Self

from orchestrator.errors import RunFailed, refuse_newer_format
from orchestrator.files import remove_unfinished
from orchestrator.redaction import redact
from orchestrator.store import migrations
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import Artifacts, stamps
from orchestrator.store.tracking.delivery import Delivery
from orchestrator.store.tracking.journal import Journal
from orchestrator.store.tracking.limits import LONGEST_NAME, safe_key, safe_value
from orchestrator.store.tracking.mirror import Mirror
from orchestrator.store.tracking.run_folder import RunBusy, RunFolder
from orchestrator.store.tracking.store import STALE_AFTER_S, RunInfo, Store, describe
from orchestrator.store.tracking.trust import mark_as_downloaded
from orchestrator.terminal import note, warn

FORMAT = migrations.RUN_VERSION
_WAIT_WHEN_STOPPED_S = 3.0


class Recorder:
    """Holds the run's lock until its `with` block ends: FINISHED, KILLED by a signal, or FAILED by an error.

    Whatever is put in `files` becomes an artifact. Write there through `orchestrator.files`, never in place.
    """

    def __init__(self, store: Store, folder: RunFolder, name: str, delivery: Delivery) -> None:
        self.id = folder.run_id
        self.name = name
        self.files = folder.files
        self.metrics: dict[str, float] = {}  # the last value of each that this process logged
        self.status_on_error = "FAILED"
        self.delete_at_end = False  # for a run that was refused before it trained; MLflow can restore it
        self._store = store
        self._folder = folder
        try:
            self._journal = Journal(folder.journal)
            self._journal.append(status="RUNNING")
            self.set_tags({tags.HOST: socket.gethostname(), tags.ERROR: None})
            folder.mark_pending()
        except BaseException:
            folder.release()
            raise
        self._mirror = Mirror(store, self.id, delivery)

    @classmethod
    def create(
        cls, store: Store, experiment: str, name: str | None, run_tags: Mapping[str, Any], kind: str = ""
    ) -> Self:
        """Create a run. Without a name it is numbered in its experiment: `digits-3`, or `digits-KIND-3`."""
        experiment, name = redact([experiment, name])
        experiment_id = store.experiment_id(experiment)
        if not name:
            number = store.next_number(experiment_id)
            name = "-".join(filter(None, [experiment[:200], kind, str(number)]))
        name = safe_value(name, LONGEST_NAME)
        own_tags = {tags.FORMAT: FORMAT, tags.USER: _user(), tags.SOURCE: "orchestrator", **_ownership(store)}
        all_tags = {
            safe_key(key): safe_value(value)
            for key, value in _redacted({**own_tags, **run_tags}).items()
            if value is not None
        }
        folder = RunFolder(store, store.create_run(experiment_id, name, all_tags))
        folder.acquire(name)
        return cls(store, folder, name, Delivery(store, folder))

    @classmethod
    def reopen(cls, store: Store, run: RunInfo, wait_s: float = 0, is_known_dead: bool = False) -> Self:
        """Continue a run, taking it over if another folder wrote it. A local writer gets `wait_s` to end."""
        refuse_newer_format(f"Run {run.name}", int(run.tags.get(tags.FORMAT, FORMAT)), FORMAT)
        folder = RunFolder(store, run.id)
        folder.acquire(run.name, wait_s)
        try:
            remove_unfinished(folder.path)
            if not store.is_ours(run.tags):
                if not is_known_dead:
                    _refuse_if_alive(store, run)
                # What this folder logged before it lost the run must not overwrite the newer record.
                folder.journal.unlink(missing_ok=True)
                folder.delivered.unlink(missing_ok=True)
            delivery = Delivery(store, folder)
            if not folder.journal.exists() or not stamps(folder.files):
                delivery.count_as_sent(_restore_files(store, run, folder))
            if store.is_remote:
                with store.errors():
                    for key, value in _ownership(store).items():
                        store.client.set_tag(run.id, key, value, synchronous=True)
        except BaseException:
            folder.release()
            raise
        return cls(store, folder, run.name, delivery)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.end("KILLED", _WAIT_WHEN_STOPPED_S)
            return
        if error and self.status_on_error == "FAILED":
            with contextlib.suppress(OSError):
                self.set_tags({tags.ERROR: describe(error)})
        self.end(self.status_on_error if error else "FINISHED")
        if self.delete_at_end and not self._folder.is_pending:
            with self._store.errors():
                self._store.client.delete_run(self.id)
            shutil.rmtree(self._folder.path, ignore_errors=True)

    def log_metrics(self, step: int, values: Mapping[str, float]) -> None:
        """Log metrics. Of the values logged for one name and step, MLflow gets the first."""
        if self._mirror.lost:
            raise RunFailed(f"Run {self.name} stops here, because {self._mirror.lost}.")
        metrics = {name: float(value) for name, value in values.items()}
        self._journal.append(step=step, metrics=metrics)
        self.metrics |= metrics

    def log_params(self, values: Mapping[str, Any]) -> None:
        """Log params. MLflow keeps the first value of each."""
        self._journal.append(params=redact(dict(values)))

    def set_tags(self, values: Mapping[str, Any]) -> None:
        """Set tags. None deletes one."""
        self._journal.append(tags=_redacted(values))

    def sync(self) -> None:
        """Make what has been logged survive a power cut."""
        self._journal.sync()

    def flush(self) -> bool:
        """Wait until MLflow has everything so far, or has failed to take it."""
        return self._mirror.flush()

    def end(self, status: str, wait_s: float | None = None) -> None:
        try:
            # Everything else goes first: a run killed while this takes its time is still an unfinished run.
            reachable = status != "FINISHED" or self._mirror.flush(wait_s)
            try:
                self._journal.append(status=status)
            except OSError:
                if status == "FINISHED":
                    raise
                return  # the disk is full; the next command marks the run
            if reachable and self._mirror.flush(wait_s):
                self._folder.mark_delivered()
            elif not self._mirror.lost:
                warn(f"MLflow lacks part of run {self.name}. The next command in this folder delivers it.")
        finally:
            self._mirror.close()
            self._journal.close()
            self._folder.release()


def _redacted(values: Mapping[str, Any]) -> dict[str, Any]:
    """Take the secrets out of tags. Every tag passes here on its way to the journal or to MLflow."""
    cleaned = dict(zip(values, redact(list(values.values())), strict=True))
    return cleaned | {key: values[key] for key in tags.NEVER_SECRET if key in values}


def _ownership(store: Store) -> dict[str, str]:
    ownership = {tags.OWNER: store.owner, tags.HOST: socket.gethostname()}
    if store.is_remote:
        ownership[tags.HEARTBEAT] = f"{time.time():.1f}"
    return ownership


def _refuse_if_alive(store: Store, run: RunInfo) -> None:
    """Watch for a new heartbeat, rather than trust the other machine's clock."""
    if run.status != "RUNNING":
        return
    host = run.tags.get(tags.HOST, "another machine")
    note(f"Run {run.name} is RUNNING on {host}. Waiting up to {STALE_AFTER_S:.0f} s for its heartbeat.")
    deadline = time.monotonic() + STALE_AFTER_S
    while time.monotonic() < deadline:
        time.sleep(1)
        if store.get_run(run.id).tags.get(tags.HEARTBEAT) != run.tags.get(tags.HEARTBEAT):
            raise RunBusy(
                f"Run {run.name} is being trained on {host}, from another folder.\n"
                "Stop it there first, or fork it."
            )


def _restore_files(store: Store, run: RunInfo, folder: RunFolder) -> list[str]:
    artifacts = Artifacts(store, run.artifact_uri)
    with store.errors():
        names = artifacts.names()
        if names and store.is_remote:
            mark_as_downloaded(folder)
        for name in names:
            artifacts.get(name, folder.files / name)
    return names


def _user() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):
        return "unknown"
