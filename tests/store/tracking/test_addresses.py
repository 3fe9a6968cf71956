"""What an address is taken for. Nothing here is contacted."""

import subprocess
import sys

import pytest

from orchestrator.errors import UserError
from orchestrator.store.tracking.artifacts import Artifacts
from orchestrator.store.tracking.connection import open_store, store_at

REMOTE = ["arn:aws:sagemaker:nowhere:0:mlflow-tracking-server/x", "dbfs:/a", "databricks", "databricks-uc"]


@pytest.mark.parametrize("uri", [*REMOTE, "postgresql://db/x", "HTTP://127.0.0.1:1"])
def test_an_address_is_never_taken_for_a_folder(workdir, uri):
    assert (store_at(uri).is_remote, store_at(uri).uri) == (True, uri)


@pytest.mark.parametrize("uri", ["dbfs:/a", "mlflow-artifacts:/1/a", "s3://bucket/a", "runs:/1/a"])
def test_remote_artifacts_have_no_folder(workdir, uri):
    assert Artifacts(store_at(None), uri).folder is None


@pytest.mark.parametrize("name", ["a b", "실험", "100%25 #1", "why?"])
def test_every_address_of_a_folder_names_the_same_store(workdir, name):
    folder = workdir / name
    for uri in (name, str(folder), folder.as_uri(), store_at(name).uri, (folder / "mlflow.db").as_uri()):
        assert store_at(uri).database == folder / "mlflow.db"
    assert Artifacts(store_at(None), folder.as_uri()).folder == folder


def test_a_file_address_on_another_host_is_refused(workdir):
    with pytest.raises(UserError, match="file:///PATH"):
        store_at("file://elsewhere/runs")


@pytest.mark.parametrize("uri", ["runs:v2", "file:a%20b"])
def test_a_store_whose_path_looks_like_an_address_still_opens(workdir, capsys, uri):
    database = open_store(f"./{uri.removeprefix('file:')}").database
    assert store_at(uri).database == database
    assert "is taken as the path" in capsys.readouterr().err


def test_listing_the_local_store_does_not_import_mlflow(workdir):
    open_store()
    script = "import sys; from orchestrator.cli.main import dispatch; dispatch(['runs']); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "sqlite3" in done.stdout.split()
    assert not {"mlflow", "sqlalchemy"} & set(done.stdout.split())
