"""Tell which SQLite file a tracking address names, if any."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from orchestrator.compat.mlflow import NAMED_STORES, import_mlflow, local_path
from orchestrator.errors import UserError
from orchestrator.store.tracking.store import describe
from orchestrator.terminal import warn


def database_of(uri: str) -> Path | None:
    """Return the SQLite file that an address names, or None if it is for MLflow's client to reach."""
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
    database = None
    if path := _path_of(uri):
        database = _database_at(path, is_file)
    # An existing store whose path holds signs such as % or ? still opens under that literal path.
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
    if is_file or path.suffix in (".db", ".sqlite"):
        return path
    return path / "mlflow.db"
