"""A registered version of a run's model never changes."""

import shlex
import shutil
from pathlib import Path

import mlflow
import pytest

import orchestrator
from orchestrator.files import whole_folder
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store, restore_artifacts
from orchestrator.store.tracking.recorder import Recorder
from tests.release.project import run_named, unpack

STORES = ["local", pytest.param("server", marks=pytest.mark.slow)]


@pytest.fixture
def use_store(workdir):
    """Open a store, and have MLflow's own functions use it too."""

    def use(uri=None):
        store = open_store(uri)
        mlflow.set_tracking_uri(store.uri)
        return store

    yield use
    mlflow.set_tracking_uri(None)


@pytest.fixture
def store(request, use_store):
    return use_store(request.getfixturevalue("server").uri if request.param == "server" else None)


def finish_with(recorder, weights, steps):
    with recorder, whole_folder(recorder.files / "model") as folder:
        (folder / "MLmodel").write_text(f"flavors: {{}}\nmodel_uuid: {weights}\n")
        (folder / "weights").write_text(weights)
        recorder.set_tags({tags.STEPS: steps})
    return recorder.id


def downloaded(uri, name="weights"):
    return Path(mlflow.artifacts.download_artifacts(uri), name).read_bytes()


@pytest.mark.parametrize("store", STORES, indirect=True)
def test_each_version_keeps_the_model_that_the_run_had_when_it_was_registered(store):
    run_id = finish_with(Recorder.create(store, "registry", None, {}), "first", 10)
    mlflow.register_model(f"runs:/{run_id}/model", run_id)
    finish_with(Recorder.reopen(store, store.get_run(run_id)), "second", 20)
    mlflow.register_model(f"runs:/{run_id}/model", run_id)
    with Recorder.reopen(store, store.get_run(run_id)):
        pass

    assert downloaded(f"models:/{run_id}/1") == b"first"
    assert downloaded(f"models:/{run_id}/2") == b"second"
    assert downloaded(f"runs:/{run_id}/model") == b"second"
    assert len(store.client.get_run(run_id).outputs.model_outputs) == 2


def test_a_lost_model_is_put_back_where_its_version_points(use_store):
    store = use_store()
    recorder = Recorder.create(store, "registry", None, {})
    (recorder.files / "config.yaml").touch()
    run_id = finish_with(recorder, "first", 10)
    mlflow.register_model(f"runs:/{run_id}/model", "shop")
    shutil.rmtree("mlruns")

    restore_artifacts(store, store.get_run(run_id))

    assert downloaded("models:/shop/1") == b"first"


@pytest.mark.slow
def test_a_server_without_logged_models_gets_the_model_as_artifacts(use_store, proxy):
    proxy.rule = lambda method, path: 404 if "logged-models" in path else None
    store = use_store(proxy.uri)
    run_id = finish_with(Recorder.create(store, "registry", None, {}), "first", 10)

    run = store.get_run(run_id)
    assert run.status == "FINISHED"
    assert downloaded(f"{run.artifact_uri}/model") == b"first"


@pytest.mark.slow
@pytest.mark.parametrize("store", STORES, indirect=True)
def test_a_registered_model_predicts_the_same_after_an_extension_and_a_clean(cli, store):
    Path("rows.csv").write_text("size,price\n" + "".join(f"{size},{2 * size}\n" for size in range(60)))
    where = f"tracking.uri={store.uri}"
    data = ["data.path=rows.csv", "data.target=price", "data.inputs=[size]"]
    run = orchestrator.train(["+experiment=regression", *data, "trainer.epochs=1", where])

    def predicted(uri):
        return mlflow.pyfunc.load_model(uri).predict({"size": 7})["prediction"][0]

    mlflow.register_model(f"runs:/{run.id}/model", run.id)
    before = predicted(f"models:/{run.id}/1")
    assert cli("resume", run.id, "trainer.epochs=6", where).returncode == 0
    assert cli("clean", "--yes", where).returncode == 0

    assert predicted(f"models:/{run.id}/1") == before
    now = orchestrator.load(run.id, tracking_uri=store.uri).predict([{"size": 7}])["prediction"][0]
    assert predicted(f"runs:/{run.id}/model") == pytest.approx(now)
    assert now != before


@pytest.mark.slow
def test_an_earlier_releases_run_that_is_registered_is_forked_instead(cli, use_store):
    unpack()
    use_store()
    mlflow.register_model(f"runs:/{run_named('binary').info.run_id}/model", "shop")
    before = downloaded("models:/shop/1", "data/weights.npz")

    refused = cli("resume", "binary", "trainer.epochs=3")

    assert refused.returncode == 2
    assert "shop version 1" in refused.stderr
    assert run_named("binary").info.status == "FINISHED"
    assert cli(*shlex.split(refused.stderr.rpartition("python -m orchestrator")[2])).returncode == 0
    assert cli("clean", "--yes").returncode == 0
    assert downloaded("models:/shop/1", "data/weights.npz") == before


def test_an_earlier_releases_model_stays_if_it_is_registered_during_an_extension(use_store):
    unpack()
    store = use_store()
    run = store.get_run(run_named("binary").info.run_id)
    recorder = Recorder.reopen(store, run)
    mlflow.register_model(f"runs:/{run.id}/model", "shop")
    before = downloaded("models:/shop/1", "MLmodel")

    finish_with(recorder, "second", 100)

    assert downloaded("models:/shop/1", "MLmodel") == before
