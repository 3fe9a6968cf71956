"""The one place that starts or joins Ray."""

import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from orchestrator.cluster.local import local_ray
from orchestrator.cluster.remote import joined_ray


@contextmanager
def connect(
    address: str | None = None,
    *,
    cores: int | None = None,
    gpus: int = 0,
    modules: Mapping[str, Path] | None = None,
) -> Iterator[Any]:
    """Yield the `ray` module, connected to the cluster at `address` or else to a private local Ray.

    `cores` and `gpus` size a local Ray, whose workers import from the working folder. `modules` are the
    user's files, by relative path, for a cluster's workers. A connection that is already open is used as
    it is, and left open.
    """
    # Read when Ray is imported: under `uv run` it would upload the folder and build a second environment.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            with _keeping_sigterm_handler():
                stack.enter_context(
                    joined_ray(ray, address, modules or {}) if address else local_ray(ray, cores, gpus)
                )
        yield ray


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """`ray.init` installs a handler that exits at once, with nothing saved."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
