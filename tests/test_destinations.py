"""Writing at a path that the user named loses nothing of theirs, and leaves nothing else behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from orchestrator.destinations import new_folder, replacing_file
from orchestrator.errors import UserError

_WAITS_WHILE_WRITING = """
import pathlib, sys
from orchestrator.destinations import new_folder
with new_folder(pathlib.Path("deep/down/model")) as unfinished:
    (unfinished / "weights").write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("exists_before", [False, True])
def test_a_file_that_arrives_in_the_folder_meanwhile_is_kept(workdir, exists_before):
    folder = Path("model")
    if exists_before:
        folder.mkdir()
    with pytest.raises(UserError, match="meanwhile"), new_folder(folder) as unfinished:
        (unfinished / "weights").write_text("ours")
        folder.mkdir(exist_ok=True)
        (folder / "notes.txt").write_text("theirs")
    assert sorted(Path().rglob("*")) == [folder, folder / "notes.txt"]


def test_an_empty_folder_is_filled(workdir):
    Path("model").mkdir()
    with new_folder(Path("model")) as unfinished:
        (unfinished / "weights").write_text("ours")
    assert sorted(Path().rglob("*")) == [Path("model"), Path("model/weights")]


@pytest.mark.parametrize("exists_before", [False, True])
def test_a_file_that_is_written_meanwhile_is_kept(workdir, exists_before):
    file = Path("out.csv")
    if exists_before:
        file.write_text("old")
    with pytest.raises(UserError, match="meanwhile"), replacing_file(file, "") as unfinished:
        unfinished.write_text("ours")
        file.write_text("theirs")
    assert file.read_text() == "theirs"
    assert os.listdir() == ["out.csv"]


def test_a_replaced_file_keeps_its_link_and_its_permissions(workdir):
    Path("private.csv").touch(mode=0o600)
    Path("out.csv").symlink_to("private.csv")
    with replacing_file(Path("out.csv"), "") as unfinished:
        unfinished.write_text("new")
    assert Path("private.csv").read_text() == "new"
    assert Path("out.csv").is_symlink()
    assert Path("private.csv").stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_not_replaced(workdir):
    os.mkfifo("out.csv")
    with pytest.raises(UserError, match="pipe"), replacing_file(Path("out.csv"), ""):
        pass
    assert Path("out.csv").is_fifo()


@pytest.mark.parametrize("kills_the_remover", [False, True])
def test_a_killed_writer_leaves_nothing_that_stays(workdir, kills_the_remover):
    command = [sys.executable, "-c", _WAITS_WHILE_WRITING]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with new_folder(Path("first")):
            pass
        assert len(os.listdir()) == 2  # a live writer's folder is left alone
        (remover,) = psutil.Process(writer.pid).children()
        if kills_the_remover:
            remover.kill()
        writer.send_signal(signal.SIGKILL)
        writer.stdout.read()  # the remover holds this pipe too, until it ends
    if kills_the_remover:
        with new_folder(Path("first")):
            pass
    assert os.listdir() == ["first"]
