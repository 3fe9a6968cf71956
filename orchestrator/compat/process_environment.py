"""The process's real environment, which native libraries and child processes see in place of `os.environ`."""

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from orchestrator.compat import features
from orchestrator.compat.patches import Patches

# Values by name. None stands for a variable that is not set.
Variables = Mapping[str, str | None]

# These take the environment as their third argument.
_LAUNCHERS = ("execve", "posix_spawn", "posix_spawnp")
_ENVIRONMENT_PLACE = 5  # among the arguments of `fork_exec`


def real_variables(names: Sequence[str]) -> dict[str, str]:
    """Return those that are set. Unlike `os.environ`, this shows what `os.putenv` has written."""
    if sys.platform == "win32":
        return {name: os.environ[name] for name in names if name in os.environ}
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    values = {name: getenv(os.fsencode(name)) for name in names}
    return {name: os.fsdecode(value) for name, value in values.items() if value is not None}


@contextlib.contextmanager
def variables_translated(names: Sequence[str], translate: Callable[[Variables], Variables]) -> Iterator[None]:
    """Let Python code set and read back these variables, while `translate` gives their real values.

    That holds for this process, and for the environment that is passed to a child.
    """
    translation = _Translation(names, translate)
    with Patches() as patches:
        # `os.environ` writes through these two.
        patches.intercept(os, "putenv", translation.write)
        patches.intercept(os, "unsetenv", translation.write)
        for launcher in _LAUNCHERS:
            if hasattr(os, launcher):
                patches.intercept(os, launcher, translation.launch)
        if os.name == "posix" and features.CHILD_ENVIRONMENTS.is_usable():
            patches.intercept(subprocess, "_fork_exec", translation.fork_exec)
            patches.intercept_on_import("_posixsubprocess", "fork_exec", translation.fork_exec)
        yield


class _Translation:
    def __init__(self, names: Sequence[str], translate: Callable[[Variables], Variables]) -> None:
        self._translate = translate
        self._written = {name: os.environ.get(name) for name in names}
        self._putenv = os.putenv
        self._unsetenv = os.unsetenv

    def write(self, _original: Callable, name: Any, value: Any = None) -> None:
        key = os.fsdecode(name)
        if key not in self._written:
            self._write_really(name, value)
            return
        self._written[key] = None
        if value is not None:
            self._written[key] = os.fsdecode(value)
        for each, real in self._translate(self._written).items():
            self._write_really(each, real)

    def launch(self, original: Callable, path: Any, argv: Any, env: Any, **options: Any) -> Any:
        if env is not None:
            env = self._for_child(env)
        return original(path, argv, env, **options)

    def fork_exec(self, original: Callable, *arguments: Any) -> Any:
        changed = list(arguments)
        lines = arguments[_ENVIRONMENT_PLACE]
        if lines is not None:
            real = self._for_child(dict(line.split(b"=", 1) for line in lines))
            changed[_ENVIRONMENT_PLACE] = [os.fsencode(f"{name}={value}") for name, value in real.items()]
        return original(*changed)

    def _write_really(self, name: Any, value: Any) -> None:
        if value is None:
            self._unsetenv(name)
        else:
            self._putenv(name, value)

    def _for_child(self, environment: Mapping[Any, Any]) -> dict[str, str]:
        given = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
        real = self._translate({name: given.get(name) for name in self._written})
        return {name: value for name, value in {**given, **real}.items() if value is not None}
