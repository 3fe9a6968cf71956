"""Join a Ray cluster, or start a private Ray, with its own token and no extra services.

A private Ray is on loopback, unless it spans the nodes of a Slurm job.
"""

import os
import secrets
import shutil
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock, Timeout

from orchestrator.compat.ray import bare_node, forget_token, shut_down_at_once
from orchestrator.errors import UserError
from orchestrator.runtime.cluster import allocation, ray_job, slurm
from orchestrator.runtime.cluster.environment import environment

CONNECT_SECONDS = 5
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
_PREFIX = "ray"
_LOCK = "lock"
_MARK = "private-ray-of-orchestrator"


def is_cluster(address: str | None = None) -> bool:
    """Tell whether `connect(address)` gives other machines than this one."""
    return bool(address or ray_job.address() or slurm.other_node_count())


@contextmanager
def connect(
    address: str | None = None,
    *,
    cores: int | None = None,
    gpus: int = 0,
    modules: Mapping[str, Path] | None = None,
    stays_here: bool = False,
) -> Iterator[Any]:
    """Yield the `ray` module, connected to `address`, or this Ray Job's cluster, or else a private Ray.

    A private Ray has all nodes of this Slurm job, unless it `stays_here`. Otherwise it is local, and `cores`
    and `gpus` size it. Its workers import from the working folder. `modules` are the user's files, by
    relative path, for the workers at `address`. A connection that is already open is used as it is, and
    left open.
    """
    # Read when Ray is imported: under `uv run` it would upload the folder and build a second environment.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    import ray

    address = address or ray_job.address()
    if ray_job.has_working_dir():
        modules = None  # the job has brought them
    with ExitStack() as stack:
        if not ray.is_initialized():
            with _keeping_sigterm_handler():
                if address:
                    stack.enter_context(_joined_ray(ray, address, modules or {}))
                elif is_cluster() and not stays_here:
                    stack.enter_context(_ray_of_job(ray))
                else:
                    stack.enter_context(_private_ray(ray, {"num_cpus": cores, "num_gpus": gpus}))
        yield ray


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Put the handler back afterwards. `ray.init` installs one that exits at once, with nothing saved."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _joined_ray(ray: Any, address: str, modules: Mapping[str, Path]) -> Iterator[None]:
    _require_listener(address)
    forget_token(ray)  # of a local Ray that this process had before
    with tempfile.TemporaryDirectory() as shipped:
        for relative, file in modules.items():
            copy = Path(shipped, relative)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        try:
            ray.init(
                address=address,
                runtime_env={"working_dir": shipped} if modules else None,
                log_to_driver=False,
                logging_level="error",
            )
        except ray.exceptions.AuthenticationError:
            raise UserError(
                f"The Ray cluster at {address} needs its token.\n"
                "Set RAY_AUTH_TOKEN_PATH to a copy of the head node's ~/.ray/auth_token."
            ) from None
        except (ConnectionError, RuntimeError) as error:
            raise UserError(
                f"Could not join the Ray cluster at {address}: {error}\n"
                "Run this on one of its nodes, with the cluster's versions of Ray and Python."
            ) from None
    try:
        yield
    finally:
        ray.shutdown()


def _require_listener(address: str) -> None:
    """Refuse an address where nothing answers. Ray itself would try for minutes."""
    if address == "auto":
        return
    host = port = None
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        host = parts.hostname
        port = parts.port
    if not host or not port:
        raise UserError(
            f"ray.address={address} is not a cluster's address.\n"
            "On one of the cluster's nodes, pass the head's host:port, or auto."
        )
    try:
        socket.create_connection((host, port), CONNECT_SECONDS).close()
    except OSError as error:
        raise UserError(
            f"No Ray cluster answers at {address} ({error}).\n"
            "Start one with `ray start --head`, or leave out ray.address to use this machine."
        ) from None


@contextmanager
def _ray_of_job(ray: Any) -> Iterator[None]:
    nodes = slurm.other_nodes()
    address = allocation.address_towards(slurm.host_of(nodes[0]))
    options = allocation.own_resources()
    memory = options.pop("memory")
    options |= {"_memory": memory, "_node_name": slurm.this_node()}
    with ExitStack() as stack:
        # The head's handler would end this process at once, also while the other nodes join.
        with environment({slurm.SPANNED: "1"}), _keeping_sigterm_handler():
            stack.enter_context(_private_ray(ray, options, address))
        stack.enter_context(allocation.joined_by(ray, nodes))
        yield


@contextmanager
def _private_ray(ray: Any, options: Mapping[str, Any], address: str | None = None) -> Iterator[None]:
    """Start a Ray that other machines reach at `address`. Without one, it listens on loopback."""
    # A token in the environment keeps Ray from writing one into the user's home.
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with temp_folder() as folder, environment({**ENVIRONMENT, **token}), reserved_port() as port:
        forget_token(ray)
        try:
            with bare_node(ray, port, address):
                ray.init(
                    address="local",
                    object_store_memory=OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level="error",
                    _temp_dir=str(folder),
                    **options,
                )
            yield
        finally:
            shut_down_at_once(ray)
            forget_token(ray)


@contextmanager
def reserved_port() -> Iterator[int]:
    """Hold a free port, so that no other program gets it. Ray is given one for the agents that it lacks."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@contextmanager
def temp_folder() -> Iterator[Path]:
    """Make a folder for Ray's sockets and logs, and remove those that killed processes have left."""
    root = tempfile.gettempdir()
    if len(root) > LONGEST_ROOT and os.name == "posix":
        root = "/tmp"
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=root))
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
