"""Carry the values of `script.set` to every place that loads the script again."""

import contextlib
import functools
import marshal
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from orchestrator.compat.script_loading import (
    calling_in_children,
    forget_preloaded_main,
    replace_code,
    replaced_code,
)

# The audit events that start a program, each with the place of its command among the event's arguments.
_COMMAND_PLACES = {"subprocess.Popen": 1, "os.exec": 1, "os.posix_spawn": 1, "os.system": 0}
_PYTHON = re.compile(r"python[\d.]*(\.exe)?")


@contextlib.contextmanager
def keeping_constants(code: CodeType, refuse: Callable[[str], None]) -> Iterator[None]:
    """Within this, an import of the script and a spawned child both run `code` in place of its file.

    Args:
        refuse: Is called with the cause if the script starts itself as a program, which nothing reaches.
    """
    is_active = True

    def refuse_new_python(event: str, arguments: tuple) -> None:
        if event in _COMMAND_PLACES and is_active and _runs(arguments[_COMMAND_PLACES[event]], code):
            refuse(
                f"script.set cannot take effect: {os.path.basename(code.co_filename)} starts itself in a new "
                "Python, which would read the values in the file.\n"
                "Start it with multiprocessing, or pass the value to it as an argument."
            )

    sys.addaudithook(refuse_new_python)
    in_child = functools.partial(_replace_in_child, marshal.dumps(code))
    try:
        with replaced_code(code), calling_in_children(in_child):
            yield
    finally:
        is_active = False  # an audit hook cannot be removed


def _replace_in_child(marshalled: bytes) -> None:
    replace_code(marshal.loads(marshalled))
    forget_preloaded_main()


def _runs(command: Any, code: CodeType) -> bool:
    """Whether a command, as a list or for a shell, has Python run the file of `code`."""
    if isinstance(command, str | bytes | os.PathLike):
        command = [command]
    words = [os.fsdecode(word) for word in command]
    if len(words) == 1 or words[1:2] == ["-c"]:
        with contextlib.suppress(ValueError):
            words = shlex.split(words[-1])
    for place, word in enumerate(words):
        if _PYTHON.fullmatch(os.path.basename(word)):
            program = next((each for each in words[place + 1 :] if not each.startswith("-")), "")
            files = [file for file in (program, f"{program}.py") if os.path.isfile(file)]
            if any(os.path.samefile(file, code.co_filename) for file in files):
                return True
    return False
