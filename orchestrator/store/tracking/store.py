"""What the rest of the project sees of an MLflow store. `sqlite.py` and `server.py` hold its two forms."""

import contextlib
import functools
import hashlib
import math
import sqlite3
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from filelock import FileLock

from orchestrator.compat.mlflow import import_mlflow, is_outage
from orchestrator.errors import UserError, causes_of, disk_full_error
from orchestrator.mounts import lock_folder
from orchestrator.redaction import redact
from orchestrator.store import migrations
from orchestrator.store.tracking import tags
from orchestrator.terminal import note

STALE_AFTER_S = 20.0
WRITE_RETRY_WAITS_S = (0, 2, 4, 8)
_RUN_COUNT_TAG = "orchestrator.run_count"
# Without it, the MLflow UI opens on its view for language-model applications.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


class ServerUnavailable(UserError):
    """The tracking server is down, silent or overloaded. The same call may work later."""


@dataclass(frozen=True)
class RunInfo:
    id: str
    name: str
    status: str
    experiment_id: str
    start_time: float  # seconds since 1970
    end_time: float | None
    artifact_uri: str
    params: Mapping[str, str]
    metrics: Mapping[str, float]
    tags: Mapping[str, str]

    @classmethod
    def from_row(
        cls, row: Sequence[Any], params: Mapping, metrics: Mapping, run_tags: Mapping, redact: Callable
    ) -> Self:
        """Make it of MLflow's values. `row` has the first seven fields."""
        run_id, name, status, experiment, start_ms, end_ms, uri = row
        end_time = None
        if end_ms and status != "RUNNING":  # a reopened run keeps its old end time
            end_time = end_ms / 1000
        # A stored run may hold a credential, which no listing or page should repeat.
        return cls(
            id=run_id,
            name=redact(name or ""),
            status=status,
            experiment_id=str(experiment),
            start_time=(start_ms or 0) / 1000,
            end_time=end_time,
            artifact_uri=uri,
            params={key: redact(value) for key, value in params.items()},
            metrics={key: metric_value(value) for key, value in metrics.items()},
            tags={
                key: tag if key in tags.NEVER_SECRET else redact(tag or "") for key, tag in run_tags.items()
            },
        )

    @property
    def folds(self) -> int:
        """Return how many folds it is the parent of, which for any other run is 0."""
        return int(self.tags.get(tags.FOLDS) or migrations.folds_of_run(self.params, self.tags))

    @property
    def is_sweep(self) -> bool:
        return tags.SWEEP in self.tags

    @property
    def script(self) -> str | None:
        """Return the path of the script that it ran, if it is a script's run."""
        return self.params.get("script.path")

    @property
    def has_ended(self) -> bool:
        """Return whether the same command would start anew. A run that failed otherwise may continue."""
        return self.status == "FINISHED" or tags.DIVERGED in self.tags

    @property
    def is_unfinished_rerun(self) -> bool:
        """Return whether `rerun` started it, and has not compared it with its original."""
        return tags.RERUN_OF in self.tags and tags.RERUN_OUTCOME not in self.tags

    @property
    def is_stale(self) -> bool:
        """Return whether it is RUNNING on another machine that has missed its heartbeats."""
        heartbeat = float(self.tags.get(tags.HEARTBEAT) or math.inf)
        return self.status == "RUNNING" and time.time() - heartbeat > 3 * STALE_AFTER_S


class MetricPoint(NamedTuple):
    step: int
    value: float
    time: float  # seconds since 1970


@dataclass(frozen=True)
class Query:
    """Which runs to find. An empty field matches every run."""

    experiment_id: str | None = None
    name: str | None = None
    id_prefix: str = ""
    tagged: Mapping[str, str] = field(default_factory=dict)
    trials: bool = True  # False leaves out the trials of sweeps


class Store(Protocol):
    """An MLflow store, and the local folder that holds its runs' journals. `open_store` gives one."""

    uri: str
    shown_uri: str  # without credentials
    artifact_root: str | None = None  # where new experiments keep their files; None leaves it to the server
    home: Path  # holds the runs' folders and the locks
    name: str  # tells it from other stores with the same home
    is_remote: bool = False  # whether other machines may write to it, so that file locks cannot guard a run
    is_default: bool = False  # whether a command finds it without tracking.uri

    @property
    def exists(self) -> bool:
        """Return False only for a local store that has not been created."""

    @property
    def owner(self) -> str:
        """Return what tells this working folder from others that write to the same store."""

    def recover(self) -> None:
        """Mend what a lost machine has left half written. Only a store on a drive needs that."""
        return

    def on_delivered(self, run_id: str) -> None:
        """Note that MLflow has all of a run's records. The caller holds the run's lock."""
        return

    def check(self) -> None:
        """Raise UserError for a store that is there and cannot be used. This changes nothing."""

    def prepare(self) -> None:
        """Make the store ready to use, creating it if need be. A server needs nothing."""
        return

    def prepare_meanwhile(self) -> None:
        """Prepare the store, but a new store need only be there by the first use of `client`."""
        self.prepare()

    def experiment_names(self) -> dict[str, str]:
        """Return the names by id, without those of deleted experiments."""

    def search(self, query: Query) -> Iterator[RunInfo]:
        """Yield the runs that match, newest first. They are read lazily, so the first few come at once."""

    def get_run(self, run_id: str) -> RunInfo:
        """Return the run with this whole id, even if it is deleted. Raises UserError if there is none."""

    def curves(self, runs: Sequence[RunInfo], key: str) -> dict[str, list[MetricPoint]]:
        """Return one metric's history in order of step, by run id, for the runs that logged it."""

    @functools.cached_property
    def client(self) -> Any:
        """Return MLflow's client, which does all the writing. The first use takes seconds."""
        mlflow = import_mlflow()
        try:
            return mlflow.MlflowClient(self.uri)
        except Exception as error:  # SQLAlchemy's and a database driver's own come through as they are
            raise UserError(
                f"Cannot open the MLflow store at {self.shown_uri}: {describe(error)}\n"
                "Mend that, or leave tracking.uri and MLFLOW_TRACKING_URI unset to record in this folder."
            ) from None

    @property
    def pending_folder(self) -> Path:
        """Return the folder with an empty file for each run that is open or has something to deliver."""
        return self.home / "unsettled" / hashlib.sha256(self.name.encode()).hexdigest()[:12]

    def is_ours(self, run_tags: Mapping[str, str]) -> bool:
        """Return whether this working folder writes the run, so that its lock tells if the run is alive."""
        return not self.is_remote or run_tags.get(tags.OWNER) == self.owner

    def lock(self, name: str) -> FileLock:
        return FileLock(lock_folder(self.home) / "locks" / name)

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Turn MLflow's errors into a message that holds no credentials."""
        import requests

        try:
            yield
        except (import_mlflow().exceptions.MlflowException, requests.RequestException) as error:
            if not self.is_remote and (full := disk_full_error(error)):
                raise full from None
            message = f"The MLflow store at {self.shown_uri} failed: {describe(error)}"
            if self.is_remote and is_outage(error):
                raise ServerUnavailable(message) from None
            raise UserError(message) from None

    def experiment_id(self, name: str) -> str:
        """Find or create it. A deleted experiment keeps its name in MLflow, so the next free one is used."""
        with self.lock("experiments"), self.errors():
            candidate = name
            number = 1
            while (experiment := self._experiment(candidate)).lifecycle_stage != "active":
                number += 1
                candidate = f"{name}-{number}"
        if candidate != name:
            note(f"The experiment {name} was deleted in MLflow, so this goes to {candidate}.")
        return str(experiment.experiment_id)

    def next_number(self, experiment_id: str) -> int:
        with self.lock("experiments"), self.errors():
            number = int(self.client.get_experiment(experiment_id).tags.get(_RUN_COUNT_TAG, 0)) + 1
            self.client.set_experiment_tag(experiment_id, _RUN_COUNT_TAG, str(number))
        return number

    def create_run(self, experiment_id: str, name: str, run_tags: Mapping[str, str]) -> str:
        """Create a run, and return its id."""
        start_ms = round(time.time() * 1000)

        def find() -> str | None:
            alike = self.search(Query(experiment_id, name, tagged={tags.OWNER: self.owner}))
            return next((run.id for run in alike if run.start_time == start_ms / 1000), None)

        create = functools.partial(self.client.create_run, experiment_id, start_ms, run_tags, name)
        with self.errors():
            return str(write_once(lambda: create().info.run_id, find))

    def _experiment(self, name: str) -> Any:
        find = functools.partial(self.client.get_experiment_by_name, name)
        if found := find():
            return found
        artifacts = None
        if self.artifact_root:
            artifacts = f"{self.artifact_root}/{uuid.uuid4().hex[:8]}"
        try:
            write_once(lambda: self.client.create_experiment(name, artifacts, _EXPERIMENT_TAGS), find)
        except import_mlflow().exceptions.MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another machine was quicker
                raise
        return find()


def write_once(write: Callable[[], Any], find: Callable[[], Any]) -> Any:
    """Repeat a write that MLflow does not repeat after a 503, unless `find` shows that it arrived."""
    for wait_s in WRITE_RETRY_WAITS_S:
        try:
            return write()
        except Exception as error:
            if not is_outage(error):
                raise
        time.sleep(wait_s)
        if found := find():
            return found
    return write()


def describe(error: BaseException) -> str:
    """Return one short line, without credentials."""
    # SQLite's own words say more than the statement that SQLAlchemy puts around them.
    for cause in causes_of(error):
        if isinstance(cause, sqlite3.OperationalError):
            return str(cause)
    text: str = redact(" ".join(str(error).split())) or type(error).__name__
    if len(text) >= 300:
        return f"{text[:300]}..."
    return text


def metric_value(value: float) -> float:
    """Give back an infinity, which MLflow stores as the largest float."""
    if abs(value) == sys.float_info.max:
        return math.copysign(math.inf, value)
    return value
