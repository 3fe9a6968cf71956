"""Ray's private names. `tests/compat/` fails if they change. Callers import Ray, and pass the module in."""

import functools
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from orchestrator.compat.patches import Patches

# Ray sets this for a job's entry point, and unpacks the job's `working_dir` in a folder of this name.
JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
PACKAGES_FOLDER = "working_dir_files"


def forget_token(ray: Any) -> None:
    """Make Ray read its authentication token again."""
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def bare_node(ray: Any, agent_port: int, address: str | None = None) -> Iterator[None]:
    """Leave out the services that `ray.init` has no switch for, and listen on loopback or for `address`.

    The API server asks cloud metadata services where it runs, even with usage statistics and the dashboard
    off. It, the autoscaler's monitor and the log monitor are also most of Ray's start-up time. A Ray release
    that renames one of these fails here, and does not start unconfined.
    """
    internals = ray._private

    def start_process(original: Callable, command: list[str], kind: str, **options: Any) -> Any:
        if kind == "raylet":
            command = [*command, *_without_agents(agent_port)]  # later flags win
        return original(command, kind, **options)

    with Patches() as patches:
        patches.intercept(internals.services, "start_ray_process", start_process)
        patches.wrap(internals.ray_constants, "ENABLE_RAY_CLUSTER", lambda _: False)
        if address:  # Ray would take the one that leads to the internet
            _skip(patches, internals.services, "get_node_ip_address", address)
            _skip(patches, ray.util, "get_node_ip_address", address)
        if sys.platform == "linux":
            # A signal to this process's group must leave Ray up while the trials save. Only Linux still ends
            # Ray's processes with this one when they are outside the group.
            in_own_group = functools.partial(internals.services.ConsolePopen, process_group=0)
            patches.replace(internals.services, "ConsolePopen", in_own_group)
        # This slow check only chooses which agent to start, and none is started.
        _skip(patches, internals.utils, "get_dashboard_dependency_error", ImportError())
        for service in ("start_api_server", "start_monitor", "start_log_monitor"):
            _skip(patches, internals.node.Node, service)
        patches.replace(internals.node.Node, "_webui_url", "")
        yield


def _skip(patches: Patches, owner: Any, function: str, result: Any = None) -> None:
    """Make a function do nothing but return `result`."""
    patches.intercept(owner, function, lambda *_, **__: result)


def _without_agents(port: int) -> list[str]:
    """Return the flags that swap the raylet's two agents for processes that only wait.

    The agents would take half of the start-up time and never be called. The raylet waits for each agent to
    report its port, unless it is given one.
    """
    wait = subprocess.list2cmdline([sys.executable, "-S", "-c", "open(0).read()"])
    ports = ("metrics_agent", "metrics_export", "dashboard_agent_listen", "runtime_env_agent")
    return [
        f"--dashboard_agent_command={wait}",
        f"--runtime_env_agent_command={wait}",
        *(f"--{name}_port={port}" for name in ports),
    ]


@contextmanager
def worker_node(ray: Any, **parameters: Any) -> Iterator[Callable[[], bool]]:
    """Start a node as `ray start --address` does, on free ports, and yield a test of whether it lives."""
    settings = ray._private.parameter.RayParams(**parameters)
    node = ray._private.node.Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=True)
    try:
        yield node.remaining_processes_alive
    finally:
        _killer_of(node)()


@contextmanager
def unannounced_deaths(ray: Any) -> Iterator[None]:
    """Keep Ray from printing a page on standard output for each lost worker or node."""
    with Patches() as patches:
        _skip(patches, ray._private.worker, "print_to_stdstream")
        yield


def shut_down_at_once(ray: Any) -> None:
    """Shut Ray down without giving each of its processes a second to leave. None has anything to save."""
    if node := ray._private.worker._global_node:
        with Patches() as patches:
            patches.replace(node, "kill_all_processes", _killer_of(node))
            ray.shutdown()


def _killer_of(node: Any) -> Callable[..., None]:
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

    return kill_everything
