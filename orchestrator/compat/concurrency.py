"""Hooks at the places where Python hands work to another thread or process.

`tests/workloads/script/test_random_streams.py` fails if their meaning changes.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

from orchestrator.compat.patches import Patches

# Each of these sends a new process a dictionary, which that unpickles before it runs the main module.
_SPAWNING_MODULES = (
    "multiprocessing.spawn",
    "multiprocess.spawn",
    "loky.backend.spawn",
    "joblib.externals.loky.backend.spawn",
)


def before_each_thread(patches: Patches, notice: Callable[[threading.Thread], None]) -> None:
    """Call `notice` on the starting thread, just before a thread starts."""

    def start(original: Callable, thread: threading.Thread) -> None:
        notice(thread)
        original(thread)

    patches.intercept(threading.Thread, "start", start)


def around_each_fork(patches: Patches, before: Callable[[], None], in_child: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=patches.until_undone(before), after_in_child=patches.until_undone(in_child)
        )


def call_in_each_spawned_child(patches: Patches, make_setup: Callable[[], Callable[[], None]]) -> None:
    """Have each child of spawn or forkserver call the picklable result of `make_setup()` first."""
    # A checkout that is not installed may be on no path of the child's. It gets its real path next.
    home = {"home": str(Path(__file__).parents[2])}
    find_package = _CallWhenUnpickled(exec, "import sys; sys.path.append(home)", home)

    def add_setup(original: Callable, *arguments: Any, **named: Any) -> Any:
        data = original(*arguments, **named)
        data.setdefault("orchestrator_setups", [find_package]).append(_CallWhenUnpickled(make_setup()))
        return data

    for module in _SPAWNING_MODULES:
        patches.intercept_on_import(module, "get_preparation_data", add_setup)


class _CallWhenUnpickled:
    def __init__(self, function: Callable, *arguments: Any) -> None:
        self._call = (function, arguments)

    def __reduce__(self) -> Any:
        return self._call


def wrap_each_task(patches: Patches, new_wrapper: Callable[[], Callable[[Callable, int], Callable]]) -> None:
    """Replace the function of each task that is given to an executor or a `multiprocessing` pool.

    `new_wrapper()` is called where the work is handed in. Its result gets each task's function and number,
    perhaps on another thread, and returns the function to run.
    """

    def submit(original: Callable, pool: Any, function: Callable, /, *arguments: Any, **named: Any) -> Any:
        return original(pool, new_wrapper()(function, 0), *arguments, **named)

    def apply_async(original: Callable, pool: Any, func: Callable, *arguments: Any, **named: Any) -> Any:
        return submit(original, pool, func, *arguments, **named)

    def generate_tasks(original: Callable, *arguments: Any) -> Iterator[tuple]:
        wrap = new_wrapper()
        tasks = original(*arguments)
        return ((job, number, wrap(function, number), *rest) for job, number, function, *rest in tasks)

    patches.intercept(Pool, "apply_async", apply_async)
    patches.intercept(Pool, "_guarded_task_generation", generate_tasks)
    patches.intercept(ThreadPoolExecutor, "submit", submit)
    patches.intercept(ProcessPoolExecutor, "submit", submit)
