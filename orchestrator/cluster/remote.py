"""Join an existing Ray cluster, and check that its nodes can do our work."""

import shutil
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from orchestrator.compat.ray import forget_token
from orchestrator.errors import UserError

CONNECT_SECONDS = 5
NODE_ANSWER_SECONDS = 60


@contextmanager
def joined_ray(ray: Any, address: str, modules: Mapping[str, Path]) -> Iterator[None]:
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


def live_nodes(ray: Any) -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def on_every_node(ray: Any, function: Callable[[], Any]) -> list[tuple[str, Any]]:
    """Each working node's name, with what `function` returns there."""
    nodes = [node for node in live_nodes(ray) if node["Resources"].get("CPU")]
    pinned = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    task = ray.remote(num_cpus=0)(function)
    calls = [task.options(scheduling_strategy=pinned(node["NodeID"], soft=False)).remote() for node in nodes]
    answers = []
    for node, call in zip(nodes, calls, strict=True):
        name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        try:
            answers.append((name, ray.get(call, timeout=NODE_ANSWER_SECONDS)))
        except ray.exceptions.RayError as error:
            raise UserError(
                f"The Ray node {name} could not run a task: {error}\n"
                "Install this release of orchestrator on it, or take it out of the cluster."
            ) from None
    return answers


def require_shared_storage(ray: Any, folders: Iterable[Path], inputs: Iterable[Path] = ()) -> None:
    """Refuse a cluster with a node that lacks these inputs, or does not share these folders."""
    markers = [folder.absolute() / f".shared-{uuid.uuid4().hex}" for folder in folders]
    wanted = {str(marker): marker.parent for marker in markers}
    wanted |= {str(path.absolute()): path for path in inputs}
    paths = list(wanted)

    def unreachable() -> list[str]:
        return [path for path in paths if not Path(path).exists()]

    try:
        for marker in markers:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        for node, missing in on_every_node(ray, unreachable):
            if missing:
                raise UserError(
                    f"The Ray node {node} does not see {wanted[missing[0]]}.\n"
                    "Mount the working folder, the data and data.cache_dir at the same paths on every node."
                )
    finally:
        for marker in markers:
            marker.unlink(missing_ok=True)


def _require_listener(address: str) -> None:
    """Ray itself would try for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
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
