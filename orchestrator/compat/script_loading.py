"""Patches that follow a script into a second import of it, and into the processes that it spawns."""

import contextlib
import functools
import importlib.machinery
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any

from orchestrator.compat.concurrency import call_in_each_spawned_child

_replacements: list[CodeType] = []
_child_setups: list[Callable[[], None]] = []


def replace_code(code: CodeType) -> None:
    """Run `code` wherever this process would load its file, and cache no bytecode for that."""
    _patch_loaders()
    _replacements.append(code)


@contextlib.contextmanager
def replaced_code(code: CodeType) -> Iterator[None]:
    replace_code(code)
    try:
        yield
    finally:
        _replacements.remove(code)


def forget_preloaded_main() -> None:
    """Make a forkserver's child run the main module again, if the server has run the unchanged file."""
    main = sys.modules["__main__"]
    if _replacement_for(getattr(main, "__file__", None)):
        del main.__file__


@contextlib.contextmanager
def calling_in_children(setup: Callable[[], None]) -> Iterator[None]:
    """Call the picklable `setup` first in each process that spawn or forkserver starts, and in theirs."""
    _add_child_setup(setup)
    try:
        yield
    finally:
        _child_setups.remove(setup)


def _replacement_for(path: Any) -> CodeType | None:
    for code in _replacements:
        with contextlib.suppress(OSError, TypeError):
            if os.path.samefile(path, code.co_filename):
                return code
    return None


@functools.cache
def _patch_loaders() -> None:
    loader: Any = importlib.machinery.SourceFileLoader
    get_code = loader.get_code
    run_path = runpy.run_path

    def get_replaced_code(self: Any, fullname: str) -> Any:
        return _replacement_for(self.path) or get_code(self, fullname)

    def run_replaced_path(path_name: Any, init_globals: Any = None, run_name: str | None = None) -> Any:
        code = _replacement_for(path_name)
        if code is None:
            return run_path(path_name, init_globals, run_name)
        return _run_as_module(code, init_globals or {}, run_name or "<run_path>")

    loader.get_code = get_replaced_code
    runpy.run_path = run_replaced_path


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


def _add_child_setup(setup: Callable[[], None]) -> None:
    _patch_spawning()
    _child_setups.append(setup)


def _set_up_child(setups: list[Callable[[], None]]) -> None:
    for setup in setups:
        setup()
        _add_child_setup(setup)


@functools.cache
def _patch_spawning() -> None:
    call_in_each_spawned_child(_setup_of_child)


def _setup_of_child() -> Callable[[], None] | None:
    return functools.partial(_set_up_child, list(_child_setups)) if _child_setups else None
