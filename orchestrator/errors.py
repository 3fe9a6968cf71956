"""Errors that reach the user as one message, with an exit status and no traceback."""

import difflib
import signal
from collections.abc import Iterable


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


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence that names the nearest valid name, or lists the valid ones when none is near."""
    by_folded = {choice.casefold(): choice for choice in sorted(valid)}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]}?"
    choices = list(by_folded.values())
    if not choices:
        return ""
    return f"Choose from: {', '.join(choices[:20])}{', ...' if len(choices) > 20 else '.'}"
