"""The private parts of MLflow that we use. A failure here means that MLflow has changed them."""

import sqlite3
from contextlib import closing

import pytest
import requests

from orchestrator.compat import mlflow as compat
from orchestrator.store.tracking.connection import open_store
from tests.server import free_port


def test_a_new_stores_revision_is_the_newest_in_mlflows_migration_files(workdir):
    with closing(sqlite3.connect(open_store().database)) as database:
        ((revision,),) = database.execute("SELECT version_num FROM alembic_version")
    known, superseded = compat.schema_revisions()
    assert revision in known - superseded


def test_only_transfers_of_files_get_the_long_time_limit(workdir, monkeypatch):
    limits = {}

    def answer(_session, method, _url, timeout, **_options):
        limits[method] = timeout
        response = requests.Response()
        response.status_code, response._content = 200, b"{}"
        return response

    monkeypatch.setattr(requests.Session, "request", answer)
    (workdir / "a.txt").write_text("a")
    repository = compat.artifact_repository("mlflow-artifacts:/1/a", f"http://127.0.0.1:{free_port()}")
    repository.log_artifact("a.txt")
    repository.list_artifacts()
    assert limits == {"PUT": compat.TRANSFER_TIMEOUT_S, "GET": 20}


def test_a_refused_connection_is_an_outage_and_a_wrong_argument_is_not():
    mlflow = compat.import_mlflow()
    with pytest.raises(mlflow.exceptions.MlflowException) as refused:
        mlflow.MlflowClient(f"http://127.0.0.1:{free_port()}").search_experiments()
    assert compat.is_outage(refused.value)
    assert not compat.is_outage(mlflow.exceptions.MlflowException.invalid_parameter_value("no"))


def test_mlflow_tells_a_local_address_from_a_remote_one(tmp_path):
    assert compat.local_path((tmp_path / "한 글").as_uri()) == tmp_path / "한 글"
    assert compat.local_path("s3://bucket/runs") is None
