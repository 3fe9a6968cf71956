"""Hooks at the places where Python hands work to another thread or process.

`tests/scripts/test_random_streams.py` fails if their meaning changes.
"""

import functools
import multiprocessing.pool
import multiprocessing.spawn
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any


def before_each_thread(notice: Callable[[threading.Thread], None]) -> None:
    """Call `notice` on the starting thread, just before a thread starts."""
    start = threading.Thread.start

    @functools.wraps(start)
    def notice_and_start(thread: threading.Thread) -> None:
        notice(thread)
        start(thread)

    threading.Thread.start = notice_and_start  # type: ignore[method-assign,assignment]


def send_to_each_spawned_child(name: str, make: Callable[[], object]) -> None:
    """Have each child of `spawn` or `forkserver` unpickle `make()` before it imports the main module."""
    plain_data = multiprocessing.spawn.get_preparation_data

    @functools.wraps(plain_data)
    def preparation_data(process_name: str) -> dict[str, Any]:
        return plain_data(process_name) | {name: make()}

    multiprocessing.spawn.get_preparation_data = preparation_data  # type: ignore[assignment]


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
