"""Tell a file that we may not use from a fault in the user's code, which keeps its traceback."""

import traceback

from orchestrator.errors import UserError, is_forbidden
from orchestrator.runtime.stacks import is_users_file


def explain_forbidden(error: BaseException) -> UserError | None:
    """Return a message for a read-only disk or a missing permission, unless the user's code met it."""
    if not isinstance(error, OSError) or not is_forbidden(error):
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(is_users_file(frame.f_code.co_filename) for frame in frames):
        return None
    return UserError(
        f"Cannot use {error.filename}: {error.strerror}.\n"
        "Check that you may read and write it and its folder, then run the same command again."
    )
