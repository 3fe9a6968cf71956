"""What one trial takes of the machines, and how many fit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.config.placement import DeviceSettings
from orchestrator.errors import UserError
from orchestrator.runtime.cluster.remote import live_nodes
from orchestrator.terminal import count

# A worker with TensorFlow and a small model. It bounds the number of trials unless `search.parallel` is set.
WORKER_BYTES = 1_500_000_000


@dataclass(frozen=True)
class Node:
    cores: int
    gpus: int
    memory: int


@dataclass(frozen=True)
class Demand:
    """Trials with equal demands can take turns in one warm worker."""

    threads: int
    cpus: float  # under `threads` when there are more trials than cores
    gpus: float
    most: int | None  # at a time
    runtime: tuple[Any, ...] = ()  # the other settings that TensorFlow fixes when it starts
    kernels: str | None = None  # those that a started trial recorded, where a new one would get others

    def slots(self, nodes: Sequence[Node]) -> int:
        if self.most:
            return min(self.most, sum(_slots(node, self.cpus, self.gpus) for node in nodes))
        return sum(min(_slots(node, self.cpus, self.gpus), _memory_slots(node)) for node in nodes)


def cluster_nodes(ray: Any) -> list[Node]:
    resources = [node["Resources"] for node in live_nodes(ray)]
    return [Node(*(int(held.get(name, 0)) for name in ("CPU", "GPU", "memory"))) for held in resources]


def demand_of(device: DeviceSettings, nodes: Sequence[Node], trials: int, parallel: int | None) -> Demand:
    """Run as many of the trials at a time as there is room for, and divide the cores among them."""
    if device.workers > 1:
        return _demand_of_team(device, nodes, trials, parallel)
    gpus = _gpus_per_trial(device, nodes)
    able = [node for node in nodes if node.cores >= (device.threads or 1) and node.gpus >= gpus]
    if not able:
        cores = count(device.threads or 1, "core")
        wanted = f"{gpus:g} GPU{'s' * (gpus > 1)} and {cores}" if gpus else cores
        raise UserError(
            f"No machine can give a trial {wanted}. There is {describe(nodes)}.\n"
            "Lower device.gpus or device.threads, or pass device=cpu."
        )
    if gpus:
        room = sum(_gpu_slots(node, gpus) for node in able)
    else:
        room = parallel or sum(min(node.cores // (device.threads or 1), _memory_slots(node)) for node in able)
    at_once = min(room, trials, parallel or trials)
    cpus = next(
        cpus
        for cpus in _falling_shares(device.threads or max(node.cores for node in able))
        if sum(_slots(node, cpus, gpus) for node in able) >= at_once
    )
    threads = device.threads or max(1, int(cpus))
    return Demand(threads, cpus, gpus, parallel, (device.cpu_replicas, device.deterministic))


def _demand_of_team(
    device: DeviceSettings, nodes: Sequence[Node], trials: int, parallel: int | None
) -> Demand:
    """A trial's workers are all on one machine, and take what that many trials would."""
    workers = device.workers
    shares = [
        Node(max(1, node.cores // workers), node.gpus // workers, node.memory // workers) for node in nodes
    ]
    if _gpus_per_trial(device, nodes) and not any(node.gpus for node in shares):
        raise UserError(
            f"No machine has a GPU for each of a trial's {workers} workers. There is {describe(nodes)}.\n"
            "Lower device.workers, or pass device=cpu."
        )
    each = demand_of(replace(device, workers=1), shares, trials, parallel)
    cpus = min(each.cpus * workers, max(node.cores for node in nodes))
    return replace(each, cpus=cpus if cpus < 1 else int(cpus), gpus=each.gpus * workers, runtime=(workers,))


def describe(nodes: Sequence[Node]) -> str:
    sizes = (f"a machine with {count(node.cores, 'core')} and {count(node.gpus, 'GPU')}" for node in nodes)
    return "; ".join(sizes) or "no machine"


def _gpus_per_trial(device: DeviceSettings, nodes: Sequence[Node]) -> float:
    most = max((node.gpus for node in nodes), default=0)
    if not device.needs_gpu and not (device.may_use_gpu and most):
        return 0
    return device.gpus or (max(most, 1) if device.kind == "multi_gpu" else 1)


def _falling_shares(cores: int) -> Iterator[float]:
    """Ray takes whole cores, or a share of one."""
    yield from range(cores, 0, -1)
    yield from (math.floor(10_000 / sharers) / 10_000 for sharers in range(2, 10_000))


def _slots(node: Node, cpus: float, gpus: float) -> int:
    by_cores = node.cores // int(cpus) if cpus >= 1 else node.cores * int(1 / cpus)
    return min(by_cores, _gpu_slots(node, gpus)) if gpus else by_cores


def _memory_slots(node: Node) -> int:
    return max(1, node.memory // WORKER_BYTES)


def _gpu_slots(node: Node, gpus: float) -> int:
    # A share cannot span two cards.
    return node.gpus * int(1 / gpus + 1e-9) if gpus < 1 else node.gpus // int(gpus)
