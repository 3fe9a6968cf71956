"""Carry the values of `script.set` to every place that loads the script again."""

import contextlib
import functools
import marshal
import os
import re
import shlex
from collections.abc import Callable
from types import CodeType
from typing import Any

from orchestrator.compat.patches import Patches, permanent
from orchestrator.compat.script_loading import (
    calling_in_children,
    forget_preloaded_main,
    is_file_of,
    replace_code,
)

# The audit events that start a program, each with the place of its command among the event's arguments.
_COMMAND_PLACES = {"subprocess.Popen": 1, "os.exec": 1, "os.posix_spawn": 1, "os.system": 0}
_PYTHON = re.compile(r"python[\d.]*(\.exe)?")


def keep_constants(patches: Patches, code: CodeType, refuse: Callable[[str], None]) -> None:
    """Have an import of the script and a spawned child both run `code` in place of its file.

    Args:
        refuse: Is called with the cause if the script starts itself as a program, which nothing reaches.
    """

    def refuse_new_python(event: str, arguments: tuple) -> None:
        if _runs(arguments[_COMMAND_PLACES[event]], code):
            refuse(
                f"script.set cannot take effect: {os.path.basename(code.co_filename)} starts itself in a new "
                "Python, which would read the values in the file.\n"
                "Start it with multiprocessing, or pass the value to it as an argument."
            )

    patches.listen(_COMMAND_PLACES, refuse_new_python)
    replace_code(patches, code)
    patches.enter_context(calling_in_children(functools.partial(_replace_in_child, marshal.dumps(code))))


def _replace_in_child(marshalled: bytes) -> None:
    code = marshal.loads(marshalled)
    replace_code(permanent, code)
    forget_preloaded_main(code)


def _runs(command: Any, code: CodeType) -> bool:
    """Return whether a command, as a list or for a shell, has Python run the file of `code`."""
    if isinstance(command, str | bytes | os.PathLike):
        command = [command]
    words = [os.fsdecode(word) for word in command]
    if len(words) == 1 or words[1:2] == ["-c"]:
        with contextlib.suppress(ValueError):
            words = shlex.split(words[-1])
    for place, word in enumerate(words):
        if _PYTHON.fullmatch(os.path.basename(word)):
            program = next((each for each in words[place + 1 :] if not each.startswith("-")), "")
            if is_file_of(code, program) or is_file_of(code, f"{program}.py"):
                return True
    return False
