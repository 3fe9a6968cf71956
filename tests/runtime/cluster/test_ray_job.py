import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import orchestrator
from orchestrator.compat.ray import JOB_CONFIG_VARIABLE
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.store import Query

NAMESPACES = ["unshare", "-rnpf", "--mount-proc", "--kill-child"]
APART = [*NAMESPACES, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
HOOK = """
import json, os, pathlib
import ray, shipped

def report(evaluation):
    seen = {
        "variable": os.environ["COLOUR"],
        "module": shipped.ANSWER,
        "file": pathlib.Path("note.txt").read_text(),
        "cores": sorted(node["Resources"].get("CPU", 0) for node in ray.nodes()),
        "has_own_copy": os.path.ismount(pathlib.Path.cwd().parent),
    }
    pathlib.Path(os.environ["REPORTS"], "seen.json").write_text(json.dumps(seen))
"""


@pytest.mark.parametrize("arguments", [["+experiment=digits"], ["+experiment=digits", "tracking.uri=runs"]])
def test_a_store_in_the_jobs_temporary_folder_is_refused(cli, workdir, monkeypatch, arguments):
    folder = workdir / "runtime_resources" / "working_dir_files" / "_ray_pkg_1"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv(
        JOB_CONFIG_VARIABLE, json.dumps({"runtime_env": {"working_dir": "gcs://_ray_pkg_1.zip"}})
    )
    done = cli(*arguments)
    assert done.returncode == 2
    assert "which Ray deletes after the job" in done.stderr
    assert not list(folder.rglob("mlflow.db"))


@pytest.mark.slow
def test_a_sweep_in_a_ray_job_uses_its_cluster_and_its_environment(workdir):
    if not importlib.util.find_spec("aiohttp_cors"):
        pytest.skip("needs ray[default]")
    if not shutil.which("unshare") or subprocess.run([*APART, "true"], check=False).returncode:
        pytest.skip("needs ip and the right to make namespaces")
    for name in ("project", "shipped", "server"):
        Path(name).mkdir()
    Path("project/reporting.py").write_text(HOOK)
    Path("project/note.txt").write_text("packed")
    Path("project/rows.csv").write_text(
        "a,label\n" + "".join(f"{row},{'xy'[row % 2]}\n" for row in range(99))
    )
    Path("shipped/__init__.py").write_text("ANSWER = 42")
    runtime_env = {
        "working_dir": str(workdir / "project"),
        "py_modules": [str(workdir / "shipped")],
        "env_vars": {"COLOUR": "green", "REPORTS": str(workdir)},
    }
    sweep = ["-m", "+experiment=table", "data.path=rows.csv", "data.target=label", "trainer.epochs=1"]
    sweep += ["model=mlp", "device=cpu", "hooks=[reporting.report]", "seed=0,1"]
    jobs = [sweep, [*sweep, "tracking.uri=SERVER"]]
    open_store("server")  # quicker than the server's own creation of its tables
    root = Path(orchestrator.__file__).parents[1]
    import_path = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as ray_folder:
        arguments = [ray_folder, workdir / "server", json.dumps(runtime_env), *map(json.dumps, jobs)]
        done = subprocess.run(
            [*APART, sys.executable, "-m", "tests.runtime.cluster.job_cluster", *arguments],
            env=os.environ | {"PYTHONPATH": import_path},
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
    assert done.returncode == 0, done.stderr
    (refused_status, refusal), (status, log) = map(json.loads, done.stdout.splitlines())
    assert refused_status != 0
    assert "which Ray deletes after the job" in refusal
    assert status == 0, log
    assert json.loads(Path("seen.json").read_text()) == {
        "variable": "green",
        "module": 42,
        "file": "packed",
        "cores": [0, 1],
        "has_own_copy": True,
    }
    trials = [run for run in open_store("server").search(Query()) if tags.PARENT in run.tags]
    assert [run.status for run in trials] == ["FINISHED"] * 2
