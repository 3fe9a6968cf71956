"""Errors that reach the user as one message, with an exit status and no traceback."""

import contextlib
import difflib
import errno
import os
import signal
import sqlite3
from collections.abc import Iterable, Iterator

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class OrchestratorError(Exception):
    """The message gives the cause and the fix."""

    exit_status = 1


class UserError(OrchestratorError):
    """Bad config, bad input or a missing device."""

    exit_status = 2


class RunFailed(OrchestratorError):
    """A run or a sweep started and could not finish."""


class Stopped(KeyboardInterrupt):
    """A signal ended the work, and the message says how to continue it."""

    def __init__(self, message: str = "", signal_number: int = signal.SIGINT) -> None:
        super().__init__(message, signal_number)
        self.message = message
        self.exit_status = 128 + signal_number


def refuse_newer_format(what: object, found: int, known: int) -> None:
    if found > known:
        raise UserError(
            f"{what} has format version {found}, and this release reads up to version {known}.\n"
            "Upgrade orchestrator to open it."
        )


def is_disk_full(error: BaseException) -> bool:
    """Return whether a write failed for want of room: on the disk, in a quota, or under a limit on size."""
    return disk_full_error(error) is not None


def disk_full_error(error: BaseException) -> OSError | None:
    """Return a plain `OSError` for a full disk, in whatever error a library has reported that."""
    for cause in causes_of(error):
        if isinstance(cause, OSError) and cause.errno in _NO_ROOM:
            return OSError(cause.errno, os.strerror(cause.errno), cause.filename)
        is_sqlites = getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        # TensorFlow and HDF5 give only the system's words.
        if is_sqlites or os.strerror(errno.ENOSPC) in str(cause):
            return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return None


def causes_of(error: BaseException) -> list[Exception]:
    """Return an error and those that led to it, up to the first that has a message of ours."""
    causes: list[Exception] = []
    cause: BaseException | None = error
    while isinstance(cause, Exception) and not isinstance(cause, OrchestratorError) and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__ or cause.__context__
    return causes


def is_forbidden(error: BaseException) -> bool:
    """Return whether a file could not be used because its disk is read-only, or for want of permission."""
    is_refusal = isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES, errno.EPERM)
    return is_refusal and getattr(error, "filename", None) is not None


@contextlib.contextmanager
def writing_to(place: object, fix: str) -> Iterator[None]:
    """Explain a failure to write at a place that the user chose. A full disk is no mistake, and passes."""
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            raise
        cause = error.strerror
        if error.errno == errno.EEXIST:  # this is how `mkdir` reports a file among the parents
            cause = f"{error.filename} is not a folder"
        raise UserError(f"Cannot write {place}: {cause or error}.\n{fix}") from None


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """Return a sentence that names the nearest valid name, or lists the valid ones when none is near."""
    by_folded = {choice.casefold(): choice for choice in sorted(valid)}
    folded = name.casefold()
    for choice in difflib.get_close_matches(folded, by_folded, n=10):
        if not _shares_only_a_section(folded, choice):
            return f"Did you mean {by_folded[choice]}?"
    choices = list(by_folded.values())
    if not choices:
        return ""
    end = ", ..." if len(choices) > 20 else "."
    return f"Choose from: {', '.join(choices[:20])}{end}"


def _shares_only_a_section(first: str, second: str) -> bool:
    """Return whether only a common start makes two keys alike, as `optimizer.lr` and `optimizer.clipnorm`."""
    section, _, leaf = first.replace("/", ".").rpartition(".")
    other_section, _, other_leaf = second.replace("/", ".").rpartition(".")
    is_near = other_leaf.startswith(leaf) or difflib.get_close_matches(leaf, [other_leaf])
    return section == other_section and not is_near
