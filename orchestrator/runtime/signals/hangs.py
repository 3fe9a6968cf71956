"""Tell from the threads' stacks whether a run is waiting for the user's code."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

from orchestrator.compat.python import current_frames
from orchestrator.runtime.stacks import is_users_file, line_of, shown_path, stack_of

_OURS = "orchestrator."
_HOOKS = "orchestrator.engine.callbacks.hooks"
_FEEDER = "orchestrator.engine.feeder"
# These write the run's checkpoints and its record, which is worth any wait.
_SAVING = ("orchestrator.store.checkpoints.", "orchestrator.store.tracking.", "orchestrator.engine.state")
# These call the user's code on other threads. A thread that the user has started holds up nothing.
_CALLERS = ("orchestrator.data.", _FEEDER, "tensorflow.", "keras.")
_CALLBACK_METHOD = re.compile(r"on_\w+_(begin|end)")


@dataclass(frozen=True)
class Wait:
    """A call that the run waits for. Two are equal for the same call, wherever inside it they were found."""

    frames: tuple[FrameType, ...]
    place: str = field(compare=False)


def wait_in_own_thread(stack: list[FrameType]) -> Wait | None:
    """Return the call of the user's code that the run's own thread is in, if any."""
    users = [frame for frame in stack if _is_users(frame)]
    if not users or _is_saving(stack):
        return None
    return Wait((users[-1],), _place(users[0]))


def wait_for_another_thread(stack: list[FrameType]) -> Wait | None:
    """Return what the run's own thread may wait for: the user's code on another thread, or the input."""
    innermost = next((frame for frame in stack if _is_ours(frame) or _is_users(frame)), None)
    if innermost is None or _is_users(innermost) or _is_saving(stack):
        return None
    for top in current_frames().values():
        other = stack_of(top)
        if innermost not in other and (users := _called_for_the_run(other)):
            return Wait((innermost, users[-1]), _place(users[0]))
    if _module(innermost) == _FEEDER:
        return Wait((innermost,), "the reading of the next batch")
    return None


def _called_for_the_run(stack: list[FrameType]) -> list[FrameType]:
    """Return the user's frames that lie inside a call from one of `_CALLERS`."""
    callers = [place for place, frame in enumerate(stack) if _module(frame).startswith(_CALLERS)]
    if not callers:
        return []
    return [frame for frame in stack[: callers[-1]] if _is_users(frame)]


def _is_users(frame: FrameType) -> bool:
    """Tell whether a frame is the user's. A hook or a callback is, even from an installed package."""
    if is_users_file(frame.f_code.co_filename):
        return True
    if _module(frame).startswith((_OURS, "keras.")):
        return False
    is_hook = frame.f_back is not None and _module(frame.f_back) == _HOOKS
    return is_hook or bool(_CALLBACK_METHOD.fullmatch(frame.f_code.co_name))


def _is_ours(frame: FrameType) -> bool:
    return _module(frame).startswith(_OURS)


def _is_saving(stack: list[FrameType]) -> bool:
    return any(_module(frame).startswith(_SAVING) for frame in stack)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _place(frame: FrameType) -> str:
    line = line_of(frame)
    return f"{frame.f_code.co_name} ({shown_path(line, Path.cwd())}, line {line.number})"
