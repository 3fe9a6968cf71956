"""Hooks at the places where Python hands work to another thread or process.

`tests/workloads/script/test_random_streams.py` fails if their meaning changes.
"""

import functools
import multiprocessing.pool
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import wrapt

# Each of these sends a new process a dictionary, which that unpickles before it runs the main module.
_SPAWNING_MODULES = (
    "multiprocessing.spawn",
    "multiprocess.spawn",
    "loky.backend.spawn",
    "joblib.externals.loky.backend.spawn",
)
_setup_makers: list[Callable[[], Callable[[], None] | None]] = []


def before_each_thread(notice: Callable[[threading.Thread], None]) -> None:
    """Call `notice` on the starting thread, just before a thread starts."""
    start = threading.Thread.start

    @functools.wraps(start)
    def notice_and_start(thread: threading.Thread) -> None:
        notice(thread)
        start(thread)

    threading.Thread.start = notice_and_start  # type: ignore[method-assign,assignment]


def call_in_each_spawned_child(make_setup: Callable[[], Callable[[], None] | None]) -> None:
    """Have each child of spawn or forkserver call the picklable result of `make_setup()` first, if any."""
    if not _setup_makers:
        patch = functools.partial(
            wrapt.wrap_function_wrapper, name="get_preparation_data", wrapper=_with_setups
        )
        for module in _SPAWNING_MODULES:
            wrapt.register_post_import_hook(patch, module)
    _setup_makers.append(make_setup)


class _CallWhenUnpickled:
    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = (function, arguments)

    def __reduce__(self) -> Any:
        return self._call


def _with_setups(prepare: Any, _instance: Any, arguments: tuple, named: dict) -> Any:
    data = prepare(*arguments, **named)
    if setups := [setup for make in _setup_makers if (setup := make())]:
        # A checkout that is not installed may be on no path of the child's. It gets its real path next.
        home = {"home": str(Path(__file__).parents[2])}
        find_package = _CallWhenUnpickled(exec, "import sys; sys.path.append(home)", home)
        data["orchestrator_setups"] = [find_package, *map(_CallWhenUnpickled, setups)]
    return data


def wrap_each_task(new_wrapper: Callable[[], Callable[[Callable, int], Callable]]) -> None:
    """Replace the function of each task that is given to an executor or a `multiprocessing` pool.

    `new_wrapper()` is called where the work is handed in. Its result gets each task's function and number,
    perhaps on another thread, and returns the function to run.
    """
    pool: Any = multiprocessing.pool.Pool
    plain_apply = pool.apply_async
    plain_tasks = pool._guarded_task_generation

    @functools.wraps(plain_apply)
    def apply_async(self: Any, func: Callable, *arguments: Any, **named: Any) -> Any:
        return plain_apply(self, new_wrapper()(func, 0), *arguments, **named)

    def wrapped_tasks(self: Any, *arguments: Any) -> Iterator[tuple]:
        wrap = new_wrapper()
        tasks = plain_tasks(self, *arguments)
        return ((job, number, wrap(function, number), *rest) for job, number, function, *rest in tasks)

    def wrapping(plain_submit: Callable) -> Callable:
        @functools.wraps(plain_submit)
        def submit(self: Any, function: Callable, /, *arguments: Any, **named: Any) -> Any:
            return plain_submit(self, new_wrapper()(function, 0), *arguments, **named)

        return submit

    pool.apply_async = apply_async
    pool._guarded_task_generation = wrapped_tasks
    for executor in (ThreadPoolExecutor, ProcessPoolExecutor):
        executor.submit = wrapping(executor.submit)  # type: ignore[method-assign]
