import subprocess
import sys
import tempfile
from pathlib import Path

import orchestrator.runtime.cluster.connection as cluster

HOLDS_A_FOLDER = """
import sys, tempfile
import orchestrator.runtime.cluster.connection as cluster
tempfile.tempdir, cluster.LONGEST_ROOT = sys.argv[1], 1000
with cluster.temp_folder() as folder:
    print(folder, flush=True)
    sys.stdin.read()
"""


def test_a_killed_owners_folder_goes_with_the_next_start_and_no_other_does(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(cluster, "LONGEST_ROOT", 1000)
    not_ours = tmp_path / "raytracer"
    not_ours.mkdir()
    command = [sys.executable, "-c", HOLDS_A_FOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        held = Path(owner.stdout.readline().strip())
        with cluster.temp_folder() as first, cluster.temp_folder() as second:
            assert set(tmp_path.iterdir()) == {not_ours, held, first, second}
        owner.kill()
    with cluster.temp_folder():
        assert not held.exists()
    assert list(tmp_path.rglob("*")) == [not_ours]
