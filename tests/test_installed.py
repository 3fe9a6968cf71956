"""The package works when it is installed from a wheel, away from the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, encoding="utf-8", check=False, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it names a POSIX environment's folders")
def test_a_wheel_trains_sweeps_and_starts_a_project(workdir):
    run(
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "--target",
        "wheel",
        "--directory",
        workdir / "dist",
        cwd=ROOT,
    )
    venv.create("env")
    python, command = workdir / "env/bin/python", workdir / "env/bin/orchestrator"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-index",
        *workdir.glob("dist/*.whl"),
    )
    # The dependencies are borrowed, since a test has no network. This path does not bring the checkout with
    # it.
    (next(workdir.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import orchestrator; print(orchestrator.__file__)").startswith(str(workdir))

    assert "Finished" in run(command, "+experiment=digits", "trainer.epochs=1")
    run(command, "init", "project")
    table = run(command, "-m", "+experiment=mine", "trainer.max_steps=3", "seed=0,1", cwd="project")
    assert "seed" in table
    assert run(command, "runs", "--json", cwd="project").count('"FINISHED"') >= 1
