"""Start a Ray that is private to this process: on loopback, with a token of its own, and nothing spare."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

# Large values go through files, so the object store only carries arguments and small results.
OBJECT_STORE_BYTES = 256 * 2**20
# A Unix socket's path holds about 104 bytes, and Ray adds about 70 to the folder's.
LONGEST_TEMP_ROOT = 20

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    # Workers are this command's real work, and should not give way to every other process.
    "RAY_worker_niceness": "0",
    # Without this, Ray's agents outlive a killed driver by a minute.
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
}


@contextmanager
def local_ray(ray: Any, cores: int | None, gpus: int) -> Iterator[None]:
    temp_root = tempfile.gettempdir()
    short = len(temp_root) <= LONGEST_TEMP_ROOT or os.name != "posix"
    folder = Path(tempfile.mkdtemp(prefix="ray", dir=temp_root if short else "/tmp"))
    # A token in the environment keeps Ray from writing one into the user's home.
    with _environment({**ENVIRONMENT, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}):
        forget_token(ray)
        try:
            with _bare_node(ray):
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
            _stop(ray)
            forget_token(ray)
            shutil.rmtree(folder, ignore_errors=True)


def forget_token(ray: Any) -> None:
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _bare_node(ray: Any) -> Iterator[None]:
    """Leave out the services that `ray.init` has no switch for.

    The API server asks cloud metadata services where it runs, even with usage statistics and the dashboard
    off. It, the autoscaler's monitor and the log monitor are also most of Ray's start-up time. A Ray release
    that renames one of these fails here, and does not start unconfined.
    """
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False))
        for service in ("start_api_server", "start_monitor", "start_log_monitor"):
            stack.enter_context(mock.patch.object(ray._private.node.Node, service))
        stack.enter_context(mock.patch.object(ray._private.node.Node, "_webui_url", "", create=True))
        yield


def _stop(ray: Any) -> None:
    """Ray would give each of its processes a second to leave. None has anything to save."""
    node = ray._private.worker._global_node
    if node is None:
        return
    processes = []
    for _, service in node.live_processes():
        with suppress(psutil.Error):
            process = psutil.Process(service.pid)
            processes += [process, *process.children(recursive=True)]
    kill_services = node.kill_all_processes

    def kill_everything(**_: Any) -> None:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        kill_services(check_alive=False, wait=True)

    with mock.patch.object(node, "kill_all_processes", kill_everything):
        ray.shutdown()


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
