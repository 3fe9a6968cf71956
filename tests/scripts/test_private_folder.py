"""A trial's view shows all that the working folder holds, and no write through it reaches an original."""

import subprocess
import sys

PRELUDE = """
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from orchestrator.scripts import private_folder
private_folder._MOST_LINKS = 20
view = private_folder.PrivateFolder(Path(".orchestrator/trial"), Path(".orchestrator/claims"))
view.enter()
"""


def in_a_view(tmp_path, code):
    """In a process of its own, since an audit hook cannot be removed. Returns the lines that it prints."""
    files = [f"work/data/{kind}/{n}.jpg" for kind in ("cats", "dogs") for n in range(100)]
    for name in [*files, "work/scores.csv", "input/a/1.jpg", "beside/old.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("original")
    originals = [file for file in tmp_path.rglob("*") if file.is_file()]
    command = [sys.executable, "-c", PRELUDE + code]
    done = subprocess.run(command, cwd=tmp_path / "work", capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert {file.read_text() for file in originals} == {"original"}
    return done.stdout.split()


def test_walking_finds_every_file_of_folders_that_were_only_linked(tmp_path):
    code = """
print(len(list(Path("data").rglob("*.jpg"))), sum(len(names) for _, _, names in os.walk("data")))
Path("../input/note.txt").write_text("new")
print(len(list(Path("../input").rglob("*.jpg"))), len(view.written()))
"""
    assert in_a_view(tmp_path, code) == ["200", "200", "1", "1"]


def test_writes_from_threads_through_resolved_paths_and_after_chdir_stay_in_the_view(tmp_path):
    code = """
files = [Path(f"data/{kind}/{n}.jpg") for n in range(100) for kind in ("cats", "dogs")]
list(ThreadPoolExecutor(4).map(lambda file: file.write_text("new"), files))
Path("scores.csv").resolve().write_text("new")
os.chdir("../beside")
Path("old.txt").write_text("new")
print(*(file.read_text() for file, _ in view.written()))
"""
    assert in_a_view(tmp_path, code) == ["new"] * 202
