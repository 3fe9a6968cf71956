"""A model's folder that does not record its conventions gets those that it was trained under."""

from pathlib import Path

from orchestrator.inference.model_files import files_in_folder
from tests.release.project import unpack


def test_an_export_of_the_first_release_has_the_first_conventions(workdir):
    unpack()
    assert files_in_folder(Path("exported")).conventions == 1


def test_a_new_runs_own_model_has_the_second_conventions(trained):
    folder = Path(".orchestrator/runs", trained("text").id, "files/model")
    assert files_in_folder(folder).conventions == 2
