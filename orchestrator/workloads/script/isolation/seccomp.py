"""Have Linux pause each system call that would change a file, until another process has looked at its path.

This is seccomp's user notification (`man 2 seccomp_unotify`), which needs Linux 5.7 and no privilege. Reads
are paused only on request. It guards against accidents: a program that meant to get round it could.
"""

import contextlib
import ctypes
import errno
import os
import platform
import select
import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.workloads.script.isolation.folder_view import O_PATH, Access


class SystemCall(NamedTuple):
    """A call, with its number on each kind of processor that has it.

    Attributes:
        paths: What it does with each path, by the path's position among the arguments. None if the flags
            decide that, which are then the argument after the path.
    """

    x86_64: int
    aarch64: int | None
    paths: Mapping[int, Access | None]

    @property
    def number(self) -> Any:
        return getattr(self, platform.machine())


# The argument before each of their paths is the descriptor of the folder that the path is relative to.
_CALLS_WITH_FOLDER = {
    "openat": SystemCall(257, 56, {1: None}),
    "mkdirat": SystemCall(258, 34, {1: Access.CREATE}),
    "mknodat": SystemCall(259, 33, {1: Access.CREATE}),
    "symlinkat": SystemCall(266, 36, {2: Access.CREATE}),
    "linkat": SystemCall(265, 37, {1: Access.UNLINK, 3: Access.CREATE}),
    "unlinkat": SystemCall(263, 35, {1: Access.UNLINK}),
    "renameat": SystemCall(264, 38, {1: Access.MOVE, 3: Access.MOVE}),
    "renameat2": SystemCall(316, 276, {1: Access.MOVE, 3: Access.MOVE}),
    "fchmodat": SystemCall(268, 53, {1: Access.EDIT}),
    "fchmodat2": SystemCall(452, 452, {1: Access.EDIT}),
    "fchownat": SystemCall(260, 54, {1: Access.EDIT}),
    "futimesat": SystemCall(261, None, {1: Access.EDIT}),
    "utimensat": SystemCall(280, 88, {1: Access.EDIT}),
}
_CALLS = _CALLS_WITH_FOLDER | {
    "open": SystemCall(2, None, {0: None}),
    "creat": SystemCall(85, None, {0: Access.OVERWRITE}),
    "truncate": SystemCall(76, 45, {0: Access.EDIT}),
    "chdir": SystemCall(80, 49, {0: Access.ENTER}),
    "mkdir": SystemCall(83, None, {0: Access.CREATE}),
    "mknod": SystemCall(133, None, {0: Access.CREATE}),
    "symlink": SystemCall(88, None, {1: Access.CREATE}),
    "link": SystemCall(86, None, {0: Access.UNLINK, 1: Access.CREATE}),
    "unlink": SystemCall(87, None, {0: Access.UNLINK}),
    "rmdir": SystemCall(84, None, {0: Access.MOVE}),
    "rename": SystemCall(82, None, {0: Access.MOVE, 1: Access.MOVE}),
    "chmod": SystemCall(90, None, {0: Access.EDIT}),
    "chown": SystemCall(92, None, {0: Access.EDIT}),
    "lchown": SystemCall(94, None, {0: Access.UNLINK}),
    "utime": SystemCall(132, None, {0: Access.EDIT}),
    "utimes": SystemCall(235, None, {0: Access.EDIT}),
    "setxattr": SystemCall(188, 5, {0: Access.EDIT}),
    "removexattr": SystemCall(197, 14, {0: Access.EDIT}),
}
# A flag of these calls changes what they do with their first path: (its position, the flag, the access).
_AT_SYMLINK_NOFOLLOW = 0x100
_FLAGGED = {
    "unlinkat": (2, 0x200, Access.MOVE),  # AT_REMOVEDIR
    "linkat": (4, 0x400, Access.EDIT),  # AT_SYMLINK_FOLLOW
    "fchownat": (4, _AT_SYMLINK_NOFOLLOW, Access.UNLINK),
    "utimensat": (3, _AT_SYMLINK_NOFOLLOW, Access.UNLINK),
}
# openat2 and io_uring_setup are said not to exist, as on older kernels, so that programs use the calls above.
_HIDDEN_CALLS = (437, 425)
_SECCOMP = SystemCall(317, 277, {})
_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_ANY_BIT = 0x45
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_NOTIFY = 0x7FC00000
_NO_SUCH_CALL = 0x00050000 | errno.ENOSYS
# Offsets in `struct seccomp_data`.
_NUMBER_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_ARGUMENTS_OFFSET = 16
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | O_PATH

_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
# TSYNC and TSYNC_ESRCH cover every thread. Without SPEC_ALLOW, kernels before 5.16 slow the processor down.
_FILTER_FLAGS = 1 | 16 | 4 | 8  # the last is NEW_LISTENER
_WAIT_KILLABLE = 32  # since Linux 5.19, a signal need not interrupt a call that is being looked at
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_CONTINUE = 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_RESPONSE = struct.Struct("QqiI")
_AT_FDCWD = -100
_LONGEST_PATH = 4096


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def is_possible() -> bool:
    return sys.platform == "linux" and platform.machine() in _ARCHITECTURES and sys.maxsize > 2**32


def can_read_memory(process: int) -> bool:
    """Return whether this process may read the paths of another. Most systems allow that to ancestors."""
    try:
        os.close(os.open(f"/proc/{process}/mem", os.O_RDONLY))
    except OSError:
        return False
    return True


def pause_writes(pauses_reads: bool) -> int | None:
    """Pause the writes of this process and of all that it starts, for good.

    Returns:
        The descriptor to give to `serve` in another process, or None if the system cannot do this.
    """
    libc = ctypes.CDLL(None)
    instructions = _filter(pauses_reads)
    program = _Program(len(instructions), b"".join(instructions))
    libc.prctl(*map(ctypes.c_ulong, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    for flags in (_FILTER_FLAGS | _WAIT_KILLABLE, _FILTER_FLAGS):
        numbers = map(ctypes.c_long, (_SECCOMP.number, _SET_MODE_FILTER, flags))
        listener: int = libc.syscall(*numbers, ctypes.byref(program))
        if listener >= 0:
            return listener
    return None


def serve(listener: int, prepare: Callable[[Path, Access], None]) -> None:
    """Call `prepare` before each paused write, until no process is left. Its `OSError` fails the write."""
    import fcntl  # Windows has none

    names = {call.number: name for name, call in _CALLS.items()}
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    try:
        while waiting.poll()[0][1] & select.POLLIN:
            notification = bytearray(_NOTIFICATION.size)
            try:
                fcntl.ioctl(listener, _RECEIVE, notification)
            except (FileNotFoundError, InterruptedError):  # the caller has died, or a signal has come
                continue
            key, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
            try:
                for path, access in _paths(thread, names[number], arguments):
                    prepare(path, access)
                response = _RESPONSE.pack(key, 0, 0, _CONTINUE)
            except OSError as error:
                response = _RESPONSE.pack(key, 0, -(error.errno or errno.EIO), 0)
            with contextlib.suppress(FileNotFoundError):
                fcntl.ioctl(listener, _SEND, response)
    finally:
        os.close(listener)  # any later write fails


def _filter(pauses_reads: bool) -> list[bytes]:
    """Return the BPF program that tells the kernel which calls to pause."""
    program = [
        _instruction(_LOAD, _ARCHITECTURE_OFFSET),
        _instruction(_JUMP_IF_EQUAL, _ARCHITECTURES[platform.machine()], skip_if_true=1),
        _instruction(_RETURN, _NO_SUCH_CALL),
        _instruction(_LOAD, _NUMBER_OFFSET),
    ]
    for hidden in _HIDDEN_CALLS:
        program.append(_instruction(_JUMP_IF_EQUAL, hidden, skip_if_false=1))
        program.append(_instruction(_RETURN, _NO_SUCH_CALL))
    for call in _CALLS.values():
        if call.number is None:
            continue
        action = [_instruction(_RETURN, _NOTIFY)]
        if None in call.paths.values() and not pauses_reads:
            action = [
                _instruction(_LOAD, _ARGUMENTS_OFFSET + 8 * (min(call.paths) + 1)),
                _instruction(_JUMP_IF_ANY_BIT, _WRITE_FLAGS, skip_if_false=1),
                _instruction(_RETURN, _NOTIFY),
                _instruction(_RETURN, _ALLOW),
            ]
        program.append(_instruction(_JUMP_IF_EQUAL, call.number, skip_if_false=len(action)))
        program.extend(action)
    return [*program, _instruction(_RETURN, _ALLOW)]


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


def _paths(thread: int, name: str, arguments: list[int]) -> Iterator[tuple[Path, Access]]:
    """Yield the absolute paths of a paused call, each with what the call will do to it."""
    for index, (position, access) in enumerate(_CALLS[name].paths.items()):
        access = access or Access.of_open(arguments[position + 1]) or Access.READ
        if index == 0 and name in _FLAGGED:
            flags_position, flag, other_access = _FLAGGED[name]
            if arguments[flags_position] & flag:
                access = other_access
        text = _read_text(thread, arguments[position])
        if not text:  # the call is about a file that is open already
            continue
        if not os.path.isabs(text):
            text = os.path.join(_folder(thread, name, position, arguments), text)
        yield Path(text), access


def _folder(thread: int, name: str, position: int, arguments: list[int]) -> str:
    """Return the folder that the path at this position is relative to."""
    if name in _CALLS_WITH_FOLDER:
        descriptor = ctypes.c_int(arguments[position - 1]).value
        if descriptor != _AT_FDCWD:
            return os.readlink(f"/proc/{thread}/fd/{descriptor}")
    return os.readlink(f"/proc/{thread}/cwd")


def _read_text(thread: int, address: int) -> str:
    if not address:
        return ""
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.fsdecode(os.pread(memory, _LONGEST_PATH, address).partition(b"\0")[0])
    except OverflowError:
        raise OSError(errno.EFAULT, os.strerror(errno.EFAULT)) from None
    finally:
        os.close(memory)
