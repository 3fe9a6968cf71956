"""The machines that trials and workers are placed on: this one under a private Ray, or a cluster's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from orchestrator.config.placement import DeviceSettings
from orchestrator.config.schema import Config
from orchestrator.errors import UserError
from orchestrator.runtime.cluster.connection import connect
from orchestrator.runtime.cluster.environment import environment
from orchestrator.runtime.cluster.remote import live_nodes
from orchestrator.runtime.devices import discovery
from orchestrator.runtime.devices.budget import usable_memory
from orchestrator.runtime.devices.gpu import Gpu
from orchestrator.terminal import count


@dataclass(frozen=True)
class Node:
    cores: int
    gpus: int
    memory: int

    @classmethod
    def of(cls, ray_node: Mapping[str, Any]) -> Self:
        return cls(*(int(ray_node["Resources"].get(name, 0)) for name in ("CPU", "GPU", "memory")))

    def slots(self, cpus: float, gpus: float) -> int:
        """Count the processes of this size that fit. Each size is a whole number, or a share of one."""
        if gpus:
            return min(slots_in(self.cores, cpus), slots_in(self.gpus, gpus))
        return slots_in(self.cores, cpus)


@dataclass(frozen=True)
class Machines:
    ray: Any
    local: Node | None = None

    def nodes(self) -> list[Node]:
        if self.local:
            return [self.local]
        return [Node.of(node) for node in live_nodes(self.ray)]


@contextmanager
def local_machine(cores: int, cards: Sequence[Gpu]) -> Iterator[Machines]:
    """Start a private Ray that has these cards, which the caller has claimed."""
    mask = discovery.mask_for(cards) if cards else {}
    with environment(mask), connect(cores=cores, gpus=len(cards), stays_here=True) as ray:
        yield Machines(ray, Node(cores, len(cards), usable_memory()))


@contextmanager
def joined_cluster(config: Config, modules: Mapping[str, Path]) -> Iterator[Machines]:
    """Join the cluster at `ray.address`, or that of this Ray Job or Slurm job."""
    if config.device.select is not None:
        raise UserError(
            "device.select does not apply on a Ray cluster, where Ray chooses the GPUs.\n"
            "Start each node with a visibility mask that leaves it the right ones."
        )
    with connect(config.ray.address, modules=modules) as ray:
        yield Machines(ray)


def slots_in(units: int, size: float) -> int:
    """Count the processes that fit on this many cores or cards. A share cannot span two."""
    if size < 1:
        return units * int(1 / size + 1e-9)
    return units // int(size)


def total_slots(nodes: Sequence[Node], cpus: float, gpus: float) -> int:
    return sum(node.slots(cpus, gpus) for node in nodes)


def gpus_per_process(device: DeviceSettings, nodes: Sequence[Node]) -> float:
    most = max((node.gpus for node in nodes), default=0)
    if not device.needs_gpu and not (device.may_use_gpu and most):
        return 0
    if device.kind == "multi_gpu":
        return device.gpus or max(most, 1)
    return device.gpus or 1


def describe(nodes: Sequence[Node]) -> str:
    sizes = (f"a machine with {count(node.cores, 'core')} and {count(node.gpus, 'GPU')}" for node in nodes)
    return "; ".join(sizes) or "no machine"
