"""Check that a Ray cluster's nodes can do our work."""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from orchestrator.errors import UserError

NODE_ANSWER_SECONDS = 60


def live_nodes(ray: Any) -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def on_every_node(ray: Any, function: Callable[[], Any]) -> list[tuple[str, Any]]:
    """Return each working node's name, with what `function` returns there."""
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
    wanted = {}
    with ExitStack() as markers:
        for folder in map(Path.absolute, folders):
            folder.mkdir(parents=True, exist_ok=True)
            marker = markers.enter_context(tempfile.NamedTemporaryFile(prefix=".shared-", dir=folder))
            wanted[Path(marker.name)] = folder
        wanted |= {path.absolute(): path for path in inputs}

        def unreachable() -> list[Path]:
            return [named for path, named in wanted.items() if not path.exists()]

        for node, missing in on_every_node(ray, unreachable):
            if missing:
                raise UserError(
                    f"The Ray node {node} does not see {missing[0]}.\n"
                    "Mount the working folder, the data and data.cache_dir at the same paths on every node."
                )


def require_shared_locks(ray: Any, folder: Path) -> None:
    """Refuse a file system on which a node can take a lock that this process holds. Some are mounted so."""
    import fcntl

    kinds = {"flock": fcntl.flock, "lockf": fcntl.lockf}  # ours, and SQLite's
    with tempfile.TemporaryDirectory(prefix=".locks-", dir=folder.absolute()) as name, ExitStack() as held:

        def unheld() -> bool:
            for kind, lock in kinds.items():
                with suppress(BlockingIOError, PermissionError), Path(name, kind).open("a") as file:
                    lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return True
            return False

        fix = "Work in a folder whose file system has locks across nodes, or ask for one node."
        try:
            for kind, lock in kinds.items():
                lock(held.enter_context(Path(name, kind).open("a")), fcntl.LOCK_EX)
        except OSError as error:
            raise UserError(f"Files in {folder} cannot be locked ({error.strerror}).\n{fix}") from None
        for node, is_unheld in on_every_node(ray, unheld):
            if is_unheld:
                raise UserError(f"File locks in {folder} do not reach the Ray node {node}.\n{fix}")
