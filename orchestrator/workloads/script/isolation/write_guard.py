"""Keep native code and other programs from writing through a view's links, as well as a system can."""

import contextlib
import ctypes
import json
import os
import socket
import struct
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.errors import UserError
from orchestrator.terminal import byte_size
from orchestrator.workloads.script.isolation import seccomp
from orchestrator.workloads.script.isolation.folder_view import Access, FolderView

MOST_COPIED_BYTES = 200_000_000
MOST_COPIED_FILES = 3000
_HANDOVER_S = 60
_CREDENTIALS = struct.Struct("iII")


@dataclass(frozen=True)
class WatchRequest:
    """A trial's process asks the one that started it to prepare each of its writes."""

    view: FolderView
    process: int


def have_parent_watch(
    view: FolderView, ask: Callable[[WatchRequest], str | None], pauses_reads: bool
) -> bool:
    """Make every write of this process and its children private. Returns whether the system can.

    A thread of this process could not do the work, since native code may write while it holds the GIL.

    Args:
        pauses_reads: Whether to look at the files that are opened only to be read too.
    """
    if not seccomp.is_possible():
        return False
    address = ask(WatchRequest(view, os.getpid()))
    if address is None:
        return False
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        listener = seccomp.pause_writes(pauses_reads)
        if listener is None:
            return False
        socket.send_fds(connection, [b"."], [listener])
        os.close(listener)
    return True


def answer(question: Any, otherwise: Callable[[Any], Any] | None = None) -> Any:
    """Answer a question of a trial's process. All but a `WatchRequest` are passed to `otherwise`."""
    if not isinstance(question, WatchRequest):
        if otherwise:
            return otherwise(question)
        return None
    if not seccomp.can_read_memory(question.process):
        return None
    address = f"\0orchestrator-{uuid.uuid4().hex}"
    server = socket.socket(socket.AF_UNIX)
    server.settimeout(_HANDOVER_S)
    server.bind(address)
    server.listen()
    threading.Thread(target=_watch, args=(server, question), name="orchestrator-writes", daemon=True).start()
    return address


def _watch(server: socket.socket, request: WatchRequest) -> None:
    listeners: list[int] = []
    with server, contextlib.suppress(TimeoutError):  # the trial's process may have been killed
        while True:
            connection, _ = server.accept()
            with connection:
                peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(peer)[0] == request.process:
                    _, listeners, _, _ = socket.recv_fds(connection, 1, 1)
                    break
    for listener in listeners:
        os.set_inheritable(listener, False)
        seccomp.serve(listener, request.view.prepare)


def forbid_writes(view: FolderView) -> bool:
    """Have the sandbox of macOS refuse every write to an original. Returns whether it was seen to do so."""
    if sys.platform != "darwin":
        return False
    rules = ["(version 1)", "(allow default)", f"(deny file-write* (subpath {_quoted(view.original)}))"]
    for place in (view.root.parent, *view.shared):
        rules.append(f"(allow file-write* (subpath {_quoted(place)}))")
    message = ctypes.c_char_p()
    start_sandbox = getattr(ctypes.CDLL(None), "sandbox_init", None)
    if not start_sandbox or start_sandbox("".join(rules).encode(), ctypes.c_uint64(0), ctypes.byref(message)):
        return False
    probe = view.original / f".{uuid.uuid4().hex}"
    try:
        probe.mkdir()
    except PermissionError:
        return True
    probe.rmdir()
    return False


def _quoted(path: Path) -> str:
    return json.dumps(str(path), ensure_ascii=False)


def copy_originals(view: FolderView, script_text: str) -> None:
    """Give the view copies in place of its links, on a system that can neither pause a write nor refuse it.

    Args:
        script_text: The script's code and arguments. No copy helps if they name the working folder.

    Raises:
        UserError: Copies would not keep the originals safe, or would be too large.
    """
    problem = (
        "This system does not let us watch what native code writes (as seccomp does from Linux 5.7), "
        "so a trial or a rerun works on a copy of the working folder."
    )
    if view.original.name and str(view.original) in script_text:
        raise UserError(f"{problem}\nThe script names {view.original} itself. Use relative paths instead.")
    paths = []
    size = 0
    for path in _originals(view):
        paths.append(path)
        size += path.stat().st_size
        if size > MOST_COPIED_BYTES or len(paths) > MOST_COPIED_FILES:
            raise UserError(
                f"{problem}\n{view.original} holds more than {byte_size(MOST_COPIED_BYTES)} or "
                f"{MOST_COPIED_FILES:,} files. Move the data that the script only reads to another folder, "
                "and leave a symbolic link to it here."
            )
    for path in paths:
        view.make_private(view.inside(path), Access.EDIT)


def _originals(view: FolderView) -> Iterator[Path]:
    """Yield the working folder's own files and folders, without a repository's or an environment's."""
    folders = [view.original]
    for folder in folders:
        for path in folder.iterdir():
            if path.is_symlink() or not view.is_original(path) or not os.access(path, os.R_OK):
                continue
            if path.name == ".git" or (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists():
                continue
            if path.is_dir():
                folders.append(path)
            yield path
