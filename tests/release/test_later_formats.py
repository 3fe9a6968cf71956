"""A stored sample of each format that came after version 0.1.0 still gives what it gave."""

import json
import zipfile
from pathlib import Path

import pytest

from tests.release.comparison import differences
from tests.release.project import curves, json_of, output_of, run_named, unpack
from tests.release.samples import ARCHIVE, KILLED, MODELS, answers
from tests.workloads.script import launch


@pytest.fixture
def stored(workdir):
    unpack(ARCHIVE)
    return json.loads(Path("answers.json").read_text("utf-8"))


def test_the_archive_holds_each_version(stored):
    def versions(name):
        return {json.loads(file.read_bytes())["format"] for file in Path().rglob(name)}

    checkpoints = (zipfile.Path(file, "checkpoint.json") for file in Path().rglob("step-*.npz"))
    assert {json.loads(file.read_bytes())["format"] for file in checkpoints} == {2, 3}
    assert (versions("preprocessor.json"), versions("model.json")) == ({3, 4}, {1, 2})
    assert versions("keras.json") == versions("fit.json") == {1}
    assert all(any(Path().rglob(name)) for name in ("frozen-*.npz", "hard-negatives.npy", "first-batch.npz"))


@pytest.mark.parametrize(
    "model", [name if name == "frozen" else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def test_a_stored_run_or_export_predicts_as_it_did(stored, cli, model):
    assert not list(differences(stored[model], answers(cli, model)))


@pytest.mark.slow
@pytest.mark.parametrize("name", KILLED)
def test_a_killed_run_goes_on_to_the_curve_of_its_finished_twin(stored, cli, workdir, name):
    arguments = "resume", f"{name}-killed"
    done = launch.command(workdir, *arguments) if name == "script" else cli(*arguments)
    assert done.returncode == 0 and "from step 8" in done.stderr, done.stderr
    assert not list(differences(curves(run_named(name)), curves(run_named(f"{name}-killed"))))


@pytest.mark.slow
def test_a_stored_script_is_exported_for_keras_and_checked_on_its_first_batch(stored, cli):
    done = cli("export", "script", "again", "--format", "keras")
    assert done.returncode == 0 and "made-up" not in done.stderr, done.stderr
    assert not list(differences(stored["script"], json_of(cli, "predict", "again", "x.npy")))


def test_a_stored_diagnosis_and_a_stored_population_are_shown(stored, cli):
    assert not list(differences(stored["diagnosis"], json_of(cli, "diagnose", "diverged")))
    output_of(cli, "compare", "population", "--html", "page.html")
    assert "population" in Path("page.html").read_text("utf-8")


@pytest.mark.slow
def test_a_stored_run_is_rerun_with_its_lengths(stored, cli):
    # Close rather than identical: this may be another processor.
    assert cli("rerun", "table", "run_name=anew").returncode in (0, 3)
    assert not list(differences(curves(run_named("table")), curves(run_named("anew"))))
