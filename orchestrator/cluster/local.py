"""Start a Ray that is private to this process: on loopback, with a token of its own, and nothing spare."""

import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from orchestrator.cluster.environment import environment
from orchestrator.compat.ray import bare_node, forget_token, shut_down_at_once

# Large values go through files, so the object store only carries arguments and small results.
OBJECT_STORE_BYTES = 256 * 2**20

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    # Workers are this command's real work, and should not give way to every other process.
    "RAY_worker_niceness": "0",
    # Closes the agents' standard input when the raylet dies, which is how they know to leave.
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
}
# A Unix socket's path holds about 104 bytes, and Ray adds about 70 to the folder's.
LONGEST_ROOT = 20
_PREFIX, _LOCK, _MARK = "ray", "lock", "private-ray-of-orchestrator"


@contextmanager
def local_ray(ray: Any, cores: int | None, gpus: int) -> Iterator[None]:
    # A token in the environment keeps Ray from writing one into the user's home.
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with temp_folder() as folder, environment({**ENVIRONMENT, **token}), socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        forget_token(ray)
        try:
            with bare_node(ray, agent_port=reserved.getsockname()[1]):
                ray.init(
                    address="local",
                    num_cpus=cores,
                    num_gpus=gpus,
                    object_store_memory=OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level="error",
                    _temp_dir=str(folder),
                )
            yield
        finally:
            shut_down_at_once(ray)
            forget_token(ray)


@contextmanager
def temp_folder() -> Iterator[Path]:
    """The folder for Ray's sockets and logs. Making one removes those that killed processes have left."""
    root = tempfile.gettempdir()
    is_short = len(root) <= LONGEST_ROOT or os.name != "posix"
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=root if is_short else "/tmp"))
    try:
        with FileLock(folder / _LOCK):
            # Marked after it is locked, so that a marked folder with a free lock has no owner.
            (folder / _MARK).touch()
            _remove_abandoned(beside=folder)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(beside: Path) -> None:
    user = beside.stat().st_uid
    for folder in set(beside.parent.glob(f"{_PREFIX}*")) - {beside}:
        with suppress(Timeout, OSError):
            if folder.lstat().st_uid == user and (folder / _MARK).exists():
                with FileLock(folder / _LOCK, timeout=0):
                    pass  # Windows cannot remove a lock that is held
                shutil.rmtree(folder)
