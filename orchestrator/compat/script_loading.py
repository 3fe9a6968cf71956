"""Patches that follow a script into a second import of it, and into the processes that it spawns."""

import contextlib
import functools
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from orchestrator.compat.concurrency import call_in_each_spawned_child
from orchestrator.compat.patches import Patches, permanent


def replace_code(patches: Patches, code: CodeType) -> None:
    """Run `code` wherever this process would load its file, and cache no bytecode for that."""

    def get_code(original: Callable, loader: Any, fullname: str) -> Any:
        if is_file_of(code, loader.path):
            return code
        return original(loader, fullname)

    def run_path(original: Callable, path_name: Any, init_globals: Any = None, run_name: Any = None) -> Any:
        if is_file_of(code, path_name):
            return _run_as_module(code, init_globals or {}, run_name or "<run_path>")
        return original(path_name, init_globals, run_name)

    patches.intercept(SourceFileLoader, "get_code", get_code)
    patches.intercept(runpy, "run_path", run_path)


def forget_preloaded_main(code: CodeType) -> None:
    """Make a forkserver's child run the main module again, if the server has run the unchanged file."""
    main = sys.modules["__main__"]
    if is_file_of(code, getattr(main, "__file__", None)):
        del main.__file__


def is_file_of(code: CodeType, path: Any) -> bool:
    try:
        return os.path.samefile(path, code.co_filename)
    except (OSError, TypeError, ValueError):
        return False


def _run_as_module(code: CodeType, init_globals: dict[str, Any], name: str) -> dict[str, Any]:
    module = ModuleType(name)
    vars(module).update(init_globals, __name__=name, __file__=code.co_filename)
    earlier = sys.modules.get(name)
    sys.modules[name] = module
    try:
        exec(code, vars(module))
    finally:
        sys.modules.pop(name, None)
        if earlier:
            sys.modules[name] = earlier
    return dict(vars(module))


@contextlib.contextmanager
def calling_in_children(setup: Callable[[], None]) -> Iterator[None]:
    """Call the picklable `setup` first in each process that spawn or forkserver starts, and in theirs."""
    with Patches() as patches:
        call_in_each_spawned_child(patches, lambda: functools.partial(_set_up_child, setup))
        yield


def _set_up_child(setup: Callable[[], None]) -> None:
    setup()
    permanent.enter_context(calling_in_children(setup))
