"""MLflow's settings, and the parts of it that are not public. MLflow is slow to import, so calls do that."""

import functools
import importlib.util
import logging
import os
import re
from pathlib import Path
from typing import Any

from orchestrator.compat.patches import permanent

# How long a server may stay silent during a file's transfer. It answers only once it has stored the file.
TRANSFER_TIMEOUT_S = 900
# The tracking addresses that have no scheme and yet are no folder.
NAMED_STORES = ("databricks", "databricks-uc", "uc")
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # About 15 s of retries. With MLflow's defaults, one call to a dead server blocks for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "4",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}
_OUTAGE_CODES = ("TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED", "RESOURCE_EXHAUSTED")
_OUTAGE_STATUS = re.compile(r"(?:error code|too many) (?:408|429|50[0234])\b")


def import_mlflow() -> Any:
    """Import `mlflow`, quiet and with our time limits, unless the environment sets others."""
    for name, value in _SETTINGS.items():
        os.environ.setdefault(name, value)
    import mlflow

    for noisy in ("mlflow.store.db.utils", "alembic", "urllib3"):
        logging.getLogger(noisy).setLevel(logging.CRITICAL)
    return mlflow


def local_path(uri: str) -> Path | None:
    """Return the path that MLflow takes an address for, or None for a remote place.

    Raises MlflowException for a `file:` address on another host.
    """
    import_mlflow()
    from mlflow.utils.file_utils import local_file_uri_to_path
    from mlflow.utils.uri import is_local_uri

    if not is_local_uri(uri):
        return None
    return Path(local_file_uri_to_path(uri))


def is_outage(error: BaseException | None) -> bool:
    """Return whether a call failed because the server is down, silent or overloaded."""
    import requests

    while error is not None and not isinstance(error, requests.exceptions.SSLError):
        if isinstance(error, requests.ConnectionError | requests.Timeout):
            return True
        if getattr(error, "error_code", None) in _OUTAGE_CODES:
            return True
        # MLflow gives the status of a reply that is not its own, such as a proxy's, only in its message.
        if _OUTAGE_STATUS.search(str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False


def artifact_repository(uri: str, tracking_uri: str) -> Any:
    """Return MLflow's object for the artifacts at `uri`. Its client has no call that deletes one."""
    import_mlflow()
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    _lengthen_transfers()
    return get_artifact_repository(uri, tracking_uri=tracking_uri)


@functools.cache
def _lengthen_transfers() -> None:
    """Give files more time. MLflow has one limit for all requests, and ours suits a metric."""
    from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT
    from mlflow.store.artifact import http_artifact_repo

    def request(original: Any, host: Any, endpoint: str, method: str, *more: Any, **options: Any) -> Any:
        if method == "PUT" or (method == "GET" and options.get("stream")):
            options.setdefault("timeout", max(TRANSFER_TIMEOUT_S, MLFLOW_HTTP_REQUEST_TIMEOUT.get()))
        return original(host, endpoint, method, *more, **options)

    permanent.intercept(http_artifact_repo, "http_request", request)


def create_tables(uri: str, artifact_location: str) -> None:
    """Create an empty store in a SQLite file, and leave no connection open. The caller must sync the file."""
    import_mlflow()
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
    from sqlalchemy import Engine, event, make_url

    def without_syncing(connection: Any) -> None:
        # Each of the hundreds of statements in MLflow's migrations would wait for the disk.
        if connection.engine.url == make_url(uri):
            for setting in ("synchronous = OFF", "journal_mode = MEMORY"):
                connection.connection.execute(f"PRAGMA {setting}")

    event.listen(Engine, "engine_connect", without_syncing)
    try:
        SqlAlchemyStore(uri, artifact_location)
    finally:
        event.remove(Engine, "engine_connect", without_syncing)
    # This also drops connections to an earlier store of this name that was deleted under a live process.
    for engine in SqlAlchemyStore._engine_map.values():
        engine.dispose()


@functools.cache
def schema_revisions() -> tuple[set[str], set[str]]:
    """Return MLflow's schema revisions, and those that a later one replaces, without importing it."""
    spec = importlib.util.find_spec("mlflow")
    if not (spec and spec.origin):
        return set(), set()
    files = Path(spec.origin).parent.glob("store/db_migrations/versions/*.py")
    source = "\n".join(file.read_text("utf-8") for file in files)
    known = re.findall(r'\nrevision\b.*"(\w+)"', source)
    superseded = re.findall(r'\ndown_revision\b.*"(\w+)"', source)
    return set(known), set(superseded)
