"""Tracebacks of errors in the user's own code."""

import re
import traceback

from orchestrator.diagnostics.stacks import is_users_file

_STYLE = re.compile(r"\x1b\[[0-9;]*m")  # Keras puts bold text in its messages, also for a log file


def from_users_code(error: BaseException) -> str:
    """Without the frames that led to the user's code. An error from anywhere else keeps them all."""
    frames = error.__traceback__
    while frames and not is_users_file(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    if not frames and not (isinstance(error, SyntaxError) and is_users_file(error.filename or "<>")):
        frames = error.__traceback__
    lines = traceback.format_exception(type(error), error, frames)
    return _STYLE.sub("", "".join(lines)).strip()
