"""What one trial takes of the machines, how many fit, and the cards that a local sweep claims."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.config.placement import DeviceSettings
from orchestrator.errors import UserError
from orchestrator.runtime.devices import claims, discovery
from orchestrator.runtime.devices.advice import why_no_gpu
from orchestrator.runtime.devices.budget import usable_cores, usable_memory
from orchestrator.runtime.devices.gpu import Gpu, listed_gpus
from orchestrator.runtime.devices.memory import card_share, memory_cap
from orchestrator.runtime.devices.probe import Probe, probe_tensorflow
from orchestrator.runtime.placement.machines import (
    Machines,
    Node,
    describe,
    gpus_per_process,
    local_machine,
    slots_in,
    total_slots,
)
from orchestrator.terminal import count, note, warn

# A worker with TensorFlow and a small model. It bounds the number of trials unless `search.parallel` is set.
WORKER_BYTES = 1_500_000_000


@dataclass(frozen=True)
class Demand:
    """What a trial takes. Trials with equal demands can take turns in one warm worker."""

    threads: int
    cpus: float  # under `threads` when there are more trials than cores
    gpus: float
    most: int | None  # at a time
    runtime: tuple[Any, ...] = ()  # the other settings that TensorFlow fixes when it starts
    kernels: str | None = None  # those that a started trial recorded, where a new one would get others

    def slots(self, nodes: Sequence[Node]) -> int:
        if self.most:
            return min(self.most, total_slots(nodes, self.cpus, self.gpus))
        return _slots_within_memory(nodes, self.cpus, self.gpus)


def demand_of(device: DeviceSettings, nodes: Sequence[Node], trials: int, parallel: int | None) -> Demand:
    """Run as many of the trials at a time as there is room for, and divide the cores among them."""
    if device.workers > 1:
        return _demand_of_team(device, nodes, trials, parallel)
    gpus = gpus_per_process(device, nodes)
    least_cores = device.threads or 1
    able = [node for node in nodes if node.slots(least_cores, gpus)]
    if not able:
        wanted = count(least_cores, "core")
        if gpus > 1:
            wanted = f"{gpus:g} GPUs and {wanted}"
        elif gpus:
            wanted = f"{gpus:g} GPU and {wanted}"
        raise UserError(
            f"No machine can give a trial {wanted}. There is {describe(nodes)}.\n"
            "Lower device.gpus or device.threads, or pass device=cpu."
        )
    if gpus:
        room = sum(slots_in(node.gpus, gpus) for node in able)
    else:
        room = parallel or _slots_within_memory(able, least_cores, 0)
    at_once = min(room, trials, parallel or trials)
    shares = _falling_shares(device.threads or max(node.cores for node in able))
    cpus = next(share for share in shares if total_slots(able, share, gpus) >= at_once)
    threads = device.threads or max(1, int(cpus))
    return Demand(threads, cpus, gpus, parallel, (device.cpu_replicas, device.deterministic))


@contextmanager
def this_machine(devices: Sequence[DeviceSettings], trials: int, parallel: int | None) -> Iterator[Machines]:
    """Start a local Ray with as many GPUs as these trials can fill."""
    with_gpu = [device for device in devices if device.may_use_gpu]
    offered = _usable_gpus(with_gpu)
    whole = Node(usable_cores(), len(offered), usable_memory())
    demands = [demand_of(device, [whole], trials, parallel) for device in devices]
    least = min(len(offered), max(map(_least_cards, with_gpu), default=0))
    most = max(math.ceil(demand.gpus * min(trials, demand.slots([whole]))) for demand in demands)
    with claims.claim(offered, least=least, most=most) as cards:
        for card, device in itertools.product(cards, with_gpu):
            memory_cap(card, card_share(device))  # refuses a share that is too small, once for all trials
        if cards:
            note(f"Trials use {listed_gpus(cards)}.")
        with local_machine(whole.cores, cards) as machines:
            yield machines


def _demand_of_team(
    device: DeviceSettings, nodes: Sequence[Node], trials: int, parallel: int | None
) -> Demand:
    """Return the demand of a trial whose workers are on one machine, and take what that many trials would."""
    workers = device.workers
    shares = [
        Node(max(1, node.cores // workers), node.gpus // workers, node.memory // workers) for node in nodes
    ]
    if gpus_per_process(device, nodes) and not any(node.gpus for node in shares):
        raise UserError(
            f"No machine has a GPU for each of a trial's {workers} workers. There is {describe(nodes)}.\n"
            "Lower device.workers, or pass device=cpu."
        )
    each = demand_of(replace(device, workers=1), shares, trials, parallel)
    cpus = min(each.cpus * workers, max(node.cores for node in nodes))
    if cpus >= 1:
        cpus = int(cpus)
    return replace(each, cpus=cpus, gpus=each.gpus * workers, runtime=(workers,))


def _falling_shares(cores: int) -> Iterator[float]:
    """Yield the sizes that Ray takes, largest first: whole cores, then shares of one."""
    yield from range(cores, 0, -1)
    for sharers in range(2, 10_000):
        yield 10_000 // sharers / 10_000


def _slots_within_memory(nodes: Sequence[Node], cpus: float, gpus: float) -> int:
    return sum(min(node.slots(cpus, gpus), max(1, node.memory // WORKER_BYTES)) for node in nodes)


def _least_cards(device: DeviceSettings) -> int:
    if device.kind == "multi_gpu" and not device.gpus:
        return 2  # and all others that are free, as in a single run
    return math.ceil(device.gpus or 1)


def _usable_gpus(devices: Sequence[DeviceSettings]) -> list[Gpu]:
    """Return the GPUs that TensorFlow can really use. It is asked only where there is a card or a plug-in."""
    if not devices:
        return []
    gpus = discovery.visible_gpus()
    probe = Probe()
    if discovery.all_cards() or discovery.has_plug_in():
        probe = probe_tensorflow()
    if probe.gpus:
        return claims.candidates(gpus or discovery.named_gpus(probe.gpus), devices[0].select)
    advice = why_no_gpu(probe.build, probe.log)
    if any(device.needs_gpu for device in devices):
        raise UserError(f"This sweep needs a GPU. {advice}")
    if advice.has_gpu:
        warn(f"trials train on the CPU. {advice}")
    return []
