"""Prepared once: the cache's key, and builds that are killed, doubled, moved or out of room."""

import errno
import gc
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from orchestrator.data.build import joined, passes
from orchestrator.data.build import write as writing
from orchestrator.data.cache import cache
from orchestrator.data.read.formats import data_file
from orchestrator.data.read.sources import fingerprint
from orchestrator.errors import RunFailed
from tests.data.preparing import contents, csv_text, numbers_csv, prepared, refusal, store_bytes, write

SETTINGS = {"target": "y", "on_bad_row": "skip"}
# Builds in forked processes, each killed before one more of the changes that a build makes on the disk.
KILL_EVERYWHERE = """
import itertools, os, signal, sys
import pyarrow
from orchestrator.data.build import joined
from orchestrator.data.read.formats import data_file
from tests.data.preparing import prepared, store_bytes

data_file.BLOCK_BYTES = 4000
joined.MOST_UNSAVED_BYTES = 5000
pyarrow.array([])

def finishes(cache_dir, deadly_change=None):
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    changes = itertools.count()

    def die(event, arguments):
        creates = event == "open" and arguments[2] & os.O_CREAT
        changes_disk = creates or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
        if changes_disk and next(changes) == deadly_change:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(die)
    dataset = prepared("mixed.csv", target="y", on_bad_row="skip", cache_dir=cache_dir)
    with open(f"{cache_dir}.result", "w") as file:
        print(sorted(store_bytes(dataset).items()), dataset.report.set_aside, file=file)
    os._exit(0)

assert finishes("clean")
for change in itertools.count():
    if finishes(f"cache{change}", change):
        break
    assert finishes(f"cache{change}"), change
    assert open(f"cache{change}.result").read() == open("clean.result").read(), change
print(change)
"""


def mixed_csv(rows=300):
    lines = [
        (index / 3, f"문장 number {index % 97} of many", "ab"[index % 2] * (index != 7))
        for index in range(rows)
    ]
    return write("mixed.csv", csv_text([("x", "t", "y"), *lines]))


def test_the_key_is_the_bytes_and_not_the_path_or_later_settings():
    first = prepared(numbers_csv(), target="y")
    again = prepared(shutil.copy("data.csv", "copy.txt"), target="y", negatives=3, batch_transform="a.b")
    assert (first.cached, again.cached) == (False, True) and again.fingerprint == first.fingerprint


def test_a_rebuild_says_what_changed(capsys, monkeypatch):
    prepared(numbers_csv(), target="y")
    prepared("data.csv", target="y", validation_fraction=0.5)
    assert "What changed: data.validation_fraction (0.1 -> 0.5)." in capsys.readouterr().err
    prepared(numbers_csv(start=1), target="y")
    assert "What changed: the data." in capsys.readouterr().err
    monkeypatch.setattr(cache, "own_code_hash", lambda: "another release")
    prepared("data.csv", target="y")
    assert "What changed: orchestrator's own code." in capsys.readouterr().err


def test_unchanged_files_are_not_hashed_again_but_an_edit_that_keeps_size_and_time_is_seen(monkeypatch):
    path, old = write("a.csv", "x,y\n1,a\n2,b\n"), (time.time() - 100,) * 2
    os.utime(path, old)
    first = prepared(path, target="y")
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, "file_digest", None)
        assert prepared(path, target="y").cached
    os.utime(write(path, "x,y\n1,a\n3,b\n"), old)
    assert os.name == "nt" or prepared(path, target="y").fingerprint != first.fingerprint


def test_data_that_changes_during_the_build_is_not_stored(monkeypatch):
    write_store = passes.write_store
    monkeypatch.setattr(passes, "write_store", lambda *given: (write_store(*given), numbers_csv(rows=41))[0])
    assert "changed while it was being prepared" in refusal(numbers_csv(), target="y")
    assert cache.entries() == []


def test_a_damaged_store_is_built_again(capsys):
    dataset = prepared(numbers_csv(), target="y")
    expected, folder = contents(dataset), dataset.folder
    del dataset
    os.truncate(folder / "0.values", 8)
    assert contents(prepared("data.csv", target="y")) == expected
    assert "its store is damaged" in capsys.readouterr().err


def test_a_moved_project_keeps_its_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(write("old/marker", "").parent)
    expected = contents(prepared(mixed_csv(), **SETTINGS))
    monkeypatch.chdir(tmp_path)
    monkeypatch.chdir(Path("old").rename("new"))
    moved = prepared("mixed.csv", **SETTINGS)
    assert moved.cached and contents(moved) == expected
    assert Path(moved.summary()["set_aside_file"]).exists() and not (tmp_path / "old").exists()


def test_a_store_in_use_is_not_removed():
    dataset = prepared(numbers_csv(), target="y", cache_dir="shared")
    write("shared/notes/own.txt", "not a store")
    [entry] = cache.entries("shared")
    assert entry.in_use and entry.fingerprint == dataset.fingerprint and not cache.remove(entry)
    del dataset
    gc.collect()
    assert cache.remove(entry) and cache.entries("shared") == []


def test_a_store_too_large_for_the_disk_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    message = refusal(source="digits")
    assert "The store of 1,797 rows needs about 152.7 kB" in message and "100.0 kB free" in message


def test_after_a_full_disk_only_the_missing_and_damaged_pieces_are_done(monkeypatch):
    monkeypatch.setattr(data_file, "BLOCK_BYTES", 2000)
    written, write_piece, room = [], writing._write_piece, 3

    def write_while_there_is_room(*arguments):
        if len(written) == room:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(write_piece(*arguments))

    clean = prepared(mixed_csv(), cache_dir="clean", **SETTINGS)
    monkeypatch.setattr(writing, "_write_piece", write_while_there_is_room)
    with pytest.raises(RunFailed, match="is full"):
        prepared("mixed.csv", **SETTINGS)
    [entry] = cache.entries()
    assert entry.fingerprint is None
    pieces = len(list(entry.folder.glob("work/read-*")))
    [damaged] = entry.folder.glob("work/*/0/0.values")
    damaged.write_bytes(bytes(damaged.stat().st_size))
    room = None
    assert store_bytes(prepared("mixed.csv", **SETTINGS)) == store_bytes(clean)
    assert len(written) == pieces + 1 > 4


@pytest.mark.parametrize("damage", [None, "grown", "cut"])
def test_a_build_continues_from_the_pieces_that_it_had_joined(monkeypatch, damage):
    monkeypatch.setattr(data_file, "BLOCK_BYTES", 2000)
    settings = {**SETTINGS, "max_tokens": 2}
    clean = prepared(write(mixed_csv(), mixed_csv().read_bytes() + b"1,2\n"), cache_dir="clean", **settings)
    monkeypatch.setattr(joined, "MOST_UNSAVED_BYTES", 1)
    written, write_piece = [], writing._write_piece

    def fail_at_the_fourth(*arguments):
        written.append(arguments[3])
        if len(written) == 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_piece(*arguments)

    monkeypatch.setattr(writing, "_write_piece", fail_at_the_fourth)
    with pytest.raises(RunFailed, match="is full"):
        prepared("mixed.csv", **settings)
    [entry] = cache.entries()
    pieces = len(list(entry.folder.glob("work/read-*")))
    [values] = entry.folder.glob("work/*/*/0.values")
    assert values.parent.name == "joined"
    if damage:
        os.truncate(values, values.stat().st_size + (4 if damage == "grown" else -4))
    continued = prepared("mixed.csv", **settings)
    assert store_bytes(continued) == store_bytes(clean) and continued.report.warnings == clean.report.warnings
    assert len(written) == pieces + (4 if damage == "cut" else 1)


def test_threads_that_ask_at_once_share_one_build():
    mixed_csv()
    with ThreadPoolExecutor(4) as pool:
        datasets = list(pool.map(lambda _: prepared("mixed.csv", **SETTINGS), range(4)))
    assert sorted(dataset.cached for dataset in datasets) == [False, True, True, True]


@pytest.mark.slow
def test_eight_first_commands_at_once_share_one_build(cli_process):
    command = ["prepare", "--json", "+experiment=table", f"data.path={numbers_csv()}", "data.target=y"]
    with ThreadPoolExecutor(8) as pool:
        summaries = [json.loads(done.stdout) for done in pool.map(lambda _: cli_process(*command), range(8))]
    assert sorted(summary["cached"] for summary in summaries) == [False] + [True] * 7
    assert all(summary["rows"] == {"train": 32, "validation": 8, "test": 0} for summary in summaries)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks after importing Arrow")
def test_a_build_killed_at_any_moment_ends_with_the_bytes_of_a_whole_one(request):
    mixed_csv(rows=250)
    environment = {**os.environ, "PYTHONPATH": str(request.config.rootpath), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", KILL_EVERYWHERE], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert int(done.stdout) > 50 and "Continuing to prepare: 1 of 3 pieces are done." in done.stderr
