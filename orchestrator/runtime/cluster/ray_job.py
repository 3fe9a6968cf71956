"""The Ray Job that this command may be the entry point of, as under `ray job submit` or KubeRay."""

import json
import os
from pathlib import Path
from typing import Any

from orchestrator.compat.ray import JOB_CONFIG_VARIABLE, PACKAGES_FOLDER
from orchestrator.errors import UserError

# Ray tells only the entry point that it is in a job. A sweep passes this on to its workers.
_WORKER_VARIABLE = "ORCHESTRATOR_IN_RAY_JOB"


def address() -> str | None:
    """Return the address of the job's cluster, or None outside a job's entry point."""
    if JOB_CONFIG_VARIABLE not in os.environ:
        return None
    return os.environ.get("RAY_ADDRESS") or "auto"


def has_working_dir() -> bool:
    """Return whether the job has brought a folder, beside which Ray takes no second one."""
    config = json.loads(os.environ.get(JOB_CONFIG_VARIABLE, "{}"))
    return bool((config.get("runtime_env") or {}).get("working_dir"))


def worker_variables() -> dict[str, str]:
    if address():
        return {_WORKER_VARIABLE: "1"}
    return {}


def within_package(path: Path) -> Path | None:
    """Return a path relative to the job's `working_dir`, or None if it lies elsewhere.

    Each node has a copy of that folder, which Ray deletes after the job.
    """
    if address():
        path = path.resolve()
        for folder in (path, *path.parents):
            if folder.parent.name == PACKAGES_FOLDER:
                return path.relative_to(folder)
    return None


def require_lasting(store_folder: Path) -> None:
    if within_package(store_folder):
        raise UserError(
            "The runs would be stored in this Ray Job's working folder, which Ray deletes after the job.\n"
            "Pass tracking.uri=http://HOST:PORT for a tracking server, or tracking.uri=/FOLDER for a volume "
            "that every node mounts."
        )


def task_options(ray: Any, at_once: int) -> dict[str, Any]:
    """Return the options for tasks that take a core each, and work on this process's files."""
    if not (address() or _WORKER_VARIABLE in os.environ):
        return {"num_cpus": 1}
    # A job's nodes need not share a disk, and its head may offer no cores. Each node has 1 of `node:ADDRESS`.
    share = 10_000 // at_once / 10_000
    node_id = ray.get_runtime_context().get_node_id()
    return {
        "num_cpus": 0,
        "resources": {f"node:{ray.util.get_node_ip_address()}": share},
        "scheduling_strategy": ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, False),
    }
