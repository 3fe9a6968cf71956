"""A trial never takes an original for the file that it has just written."""

import sys

import pytest

from tests.workloads.script.test_private_folder import in_a_view

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only seccomp sees what native code reads")


@pytest.fixture
def project(tmp_path):
    folder = tmp_path.resolve() / "project"
    folder.mkdir()
    (folder / "features.txt").write_text("old")
    return folder


def test_another_program_cannot_read_the_original_by_its_absolute_path_once_it_is_outdated(project):
    code = f"""
os.system("cat {project}/features.txt")
Path("features.txt").write_text("new")
os.system("cat features.txt; cat {project}/features.txt")
"""
    done = in_a_view(project, code, status=1)
    assert done.stdout == "oldnew"
    assert f"error: The script tried to use {project}/features.txt" in done.stderr
