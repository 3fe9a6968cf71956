"""The process's real environment, which native libraries and child processes see in place of `os.environ`."""

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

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
    with contextlib.ExitStack() as stack:

        def replace(module: Any, name: str, wrap: Callable[[Callable], Callable]) -> None:
            if original := getattr(module, name, None):
                stack.callback(setattr, module, name, original)
                setattr(module, name, wrap(original))

        # `os.environ` writes through these two.
        replace(os, "putenv", translation.wrap_writer)
        replace(os, "unsetenv", translation.wrap_writer)
        for launcher in _LAUNCHERS:
            replace(os, launcher, translation.wrap_launcher)
        replace(subprocess, "_fork_exec", translation.wrap_fork_exec)
        replace(sys.modules.get("_posixsubprocess"), "fork_exec", translation.wrap_fork_exec)
        yield


class _Translation:
    def __init__(self, names: Sequence[str], translate: Callable[[Variables], Variables]) -> None:
        self._translate = translate
        self._written = {name: os.environ.get(name) for name in names}
        self._putenv = os.putenv
        self._unsetenv = os.unsetenv

    def wrap_writer(self, original: Callable) -> Callable:
        def write(name: Any, *value: Any) -> None:
            if os.fsdecode(name) not in self._written:
                original(name, *value)
                return
            self._written[os.fsdecode(name)] = os.fsdecode(value[0]) if value else None
            for each, real in self._translate(self._written).items():
                if real is None:
                    self._unsetenv(each)
                else:
                    self._putenv(each, real)

        return write

    def wrap_launcher(self, original: Callable) -> Callable:
        def launch(path: Any, argv: Any, env: Any, **options: Any) -> Any:
            if env is not None:
                env = self._for_child(env)
            return original(path, argv, env, **options)

        return launch

    def wrap_fork_exec(self, original: Callable) -> Callable:
        def fork_exec(*arguments: Any) -> Any:
            lines = arguments[_ENVIRONMENT_PLACE]
            if lines is None:
                return original(*arguments)
            real = self._for_child(dict(line.split(b"=", 1) for line in lines))
            changed = list(arguments)
            changed[_ENVIRONMENT_PLACE] = [os.fsencode(f"{name}={value}") for name, value in real.items()]
            return original(*changed)

        return fork_exec

    def _for_child(self, environment: Mapping[Any, Any]) -> dict[str, str]:
        given = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
        real = self._translate({name: given.get(name) for name in self._written})
        return {name: value for name, value in {**given, **real}.items() if value is not None}
