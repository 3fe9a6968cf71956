"""A value of `script.set` holds wherever the script is loaded again."""

import pytest

from tests.workloads.script.launch import command

CHILDREN = """
import concurrent.futures, multiprocessing
WIDTH = 8

def widths(depth):
    import layers
    found = [WIDTH, layers.WIDTH]
    if depth:
        found += in_child(depth - 1)
    return found

def in_child(depth):
    context = multiprocessing.get_context("METHOD")
    with concurrent.futures.ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(widths, depth).result()

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["__main__"])
    print(widths(2))
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_children_their_children_and_modules_that_import_the_script_get_the_value(workdir, method):
    (workdir / "job.py").write_text(CHILDREN.replace("METHOD", method))
    (workdir / "layers.py").write_text("from job import WIDTH")
    done = command(workdir, "run", "script.set.WIDTH=5", "job.py")
    assert done.stdout == f"{[5] * 6}\n", done.stderr
    assert not list(workdir.glob("__pycache__/job.*")), "plain Python would get the value too"


@pytest.mark.parametrize(
    "start",
    ["subprocess.run([sys.executable, '-u', __file__, '1'])", "os.system(f'{sys.executable} job.py 1')"],
)
@pytest.mark.slow
def test_a_script_that_starts_itself_as_a_program_is_stopped(workdir, start):
    (workdir / "job.py").write_text(
        f"import os, subprocess, sys\nWIDTH = 8\nif sys.argv[1:]:\n    print(WIDTH)\nelse:\n    {start}"
    )
    done = command(workdir, "run", "script.set.WIDTH=5", "job.py")
    assert (done.returncode, done.stdout) == (2, "")
    assert "starts itself in a new Python" in done.stderr
