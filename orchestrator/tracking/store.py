"""An MLflow store, local or on a server, and the local folder that holds its runs' journals."""

import contextlib
import functools
import hashlib
import itertools
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from filelock import FileLock

from orchestrator.compat.mlflow import NAMED_STORES, import_mlflow, is_outage, local_path
from orchestrator.errors import UserError
from orchestrator.files import workspace, write_atomically
from orchestrator.redaction import USER_INFO, redact
from orchestrator.terminal import note, warn
from orchestrator.tracking.database import check_schema, create_database, location, sqlite_uri

_PROBE_TIMEOUT_S = 6
_RUN_COUNT_TAG = "orchestrator.run_count"
# Without it, the MLflow UI opens on its view for language-model applications.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}


__all__ = ["ServerUnavailable", "Store", "describe", "import_mlflow"]


class ServerUnavailable(UserError):
    """The tracking server is down, silent or overloaded. The same call may work later."""


class Store:
    """Get one from `opening.open_store`. MLflow is slow to import, so that waits for `client`."""

    def __init__(self, uri: str | None) -> None:
        uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"
        self.database = _database_of(uri)
        self.uri = sqlite_uri(self.database) if self.database else _with_quoted_password(uri)
        self.shown_uri: str = redact(self.uri)
        # Beside a database, so that all who share it share its locks.
        self.home = self.database.parent / workspace().name if self.database else workspace()

    @property
    def is_default(self) -> bool:
        return self.database == Path("mlflow.db").resolve()

    @property
    def exists(self) -> bool:
        return self.database is None or (self.database.is_file() and self.database.stat().st_size > 0)

    @functools.cached_property
    def client(self) -> Any:
        mlflow = import_mlflow()
        try:
            return mlflow.MlflowClient(self.uri)
        except Exception as error:  # SQLAlchemy's and a database driver's own come through as they are
            raise UserError(
                f"Cannot open the MLflow store at {self.shown_uri}: {describe(error)}\n"
                "Mend that, or leave tracking.uri and MLFLOW_TRACKING_URI unset to record in this folder."
            ) from None

    @functools.cached_property
    def owner(self) -> str:
        """Tells this working folder from others that write to the same server."""
        if self.database:
            return "local"
        file = self.home / "owner"
        with self.lock("owner"):
            if not file.exists():
                write_atomically(file, uuid.uuid4().hex)
        # The inode stays when the folder is moved, and makes a copy of the folder another owner.
        return f"{file.read_text('ascii')}-{file.stat().st_ino}"

    @property
    def unsettled(self) -> Path:
        """Holds an empty file for each run that is open or has something to deliver."""
        name = self.database.name if self.database else self.shown_uri.rstrip("/")
        return self.home / "unsettled" / hashlib.sha256(name.encode()).hexdigest()[:12]

    def lock(self, name: str) -> FileLock:
        return FileLock(self.home / "locks" / name)

    def create(self) -> None:
        import_mlflow()
        with self.lock("create"):
            if self.database and not self.exists:
                create_database(self.database)

    def check(self) -> None:
        """Refuse a store that is there and cannot be used. This changes nothing."""
        self.check_server()
        if self.database and (self.exists or self.database.is_dir()):
            check_schema(self.database)

    def check_server(self) -> None:
        if not self.uri.startswith(("http://", "https://")):
            return
        import requests

        try:
            requests.get(f"{self.uri.rstrip('/')}/health", timeout=_PROBE_TIMEOUT_S)
        except requests.exceptions.SSLError:
            return  # it is up, and MLflow has its own settings for certificates
        except requests.RequestException as error:
            timed_out = isinstance(error, requests.Timeout)
            why = f"no answer in {_PROBE_TIMEOUT_S} s" if timed_out else "cannot connect"
            raise ServerUnavailable(
                f"The tracking server at {self.shown_uri} is not reachable: {why}.\n"
                "Start it, or leave tracking.uri and MLFLOW_TRACKING_URI unset to record in this folder."
            ) from None

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Turn MLflow's errors into a message that holds no credentials."""
        import requests

        try:
            yield
        except (import_mlflow().exceptions.MlflowException, requests.RequestException) as error:
            kind = ServerUnavailable if is_outage(error) and not self.database else UserError
            raise kind(f"The MLflow store at {self.shown_uri} failed: {describe(error)}") from None

    def experiment_id(self, name: str) -> str:
        """Find or create it. A deleted experiment keeps its name in MLflow, so the next free one is used."""
        with self.lock("experiments"), self.errors():
            for candidate in itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2))):
                experiment = self._experiment(candidate)
                if experiment.lifecycle_stage == "active":
                    break
        if candidate != name:
            note(f"The experiment {name} was deleted in MLflow, so this goes to {candidate}.")
        return str(experiment.experiment_id)

    def next_number(self, experiment_id: str) -> int:
        with self.lock("experiments"), self.errors():
            number = int(self.client.get_experiment(experiment_id).tags.get(_RUN_COUNT_TAG, 0)) + 1
            self.client.set_experiment_tag(experiment_id, _RUN_COUNT_TAG, str(number))
        return number

    def _experiment(self, name: str) -> Any:
        from mlflow.exceptions import MlflowException

        if found := self.client.get_experiment_by_name(name):
            return found
        artifacts = self.database and location(self.database.parent / "mlruns" / uuid.uuid4().hex[:8])
        try:
            self.client.create_experiment(name, artifacts, _EXPERIMENT_TAGS)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another machine was quicker
                raise
        return self.client.get_experiment_by_name(name)


def describe(error: BaseException) -> str:
    """One short line, without credentials."""
    text: str = redact(" ".join(str(error).split())) or type(error).__name__
    return text if len(text) < 300 else f"{text[:300]}..."


def _with_quoted_password(uri: str) -> str:
    """Unquoted, a / ? or # in a password would end the host's name."""
    return USER_INFO.sub(lambda found: f"{quote(found[0][:-1], safe='%:')}@", uri, count=1)


def _database_of(uri: str) -> Path | None:
    """The SQLite file that an address names, or None if it is for MLflow's client to reach."""
    if uri.startswith("sqlite:") and not uri.startswith("sqlite:///"):
        file = uri.removeprefix("sqlite:").lstrip("/")
        raise UserError(
            f"The tracking address {uri} lacks a slash.\n"
            f"Write sqlite:///{file} for a path from this folder, or sqlite:////{file} for one from the root."
        )
    if re.fullmatch(r"[\w.-]+:\d+/?", uri):
        raise UserError(f"The tracking address {uri} has no scheme. Did you mean http://{uri}?")
    is_file = uri.startswith("sqlite:///")
    literal = _database_at(Path(re.sub("^(sqlite:///|file:)", "", uri)), is_file)
    path = _path_of(uri)
    database = path and _database_at(path, is_file)
    # A store whose path only looks like an address still opens.
    if literal != database and os.path.isfile(literal) and not (database and os.path.isfile(database)):
        warn(f"{uri} is taken as the path of {literal}. Move that store away to use it as an address.")
        return literal
    return database


def _path_of(uri: str) -> Path | None:
    if uri.startswith("sqlite:///"):
        if not re.search("[%?]", uri):
            return Path(uri.removeprefix("sqlite:///"))
        from sqlalchemy import make_url

        return Path(make_url(uri).database or "")
    if uri in NAMED_STORES or ("://" in uri and not uri.startswith("file:")):
        return None
    if not urlsplit(uri).scheme:
        return Path(uri)
    try:
        return local_path(uri)
    except import_mlflow().exceptions.MlflowException as error:
        raise UserError(f"{describe(error)}\nFor a folder here, write tracking.uri=file:///PATH.") from None


def _database_at(path: Path, is_file: bool) -> Path:
    path = path.expanduser().resolve()
    return path if is_file or path.suffix in (".db", ".sqlite") else path / "mlflow.db"
