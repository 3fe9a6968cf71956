"""Find room for a run's workers on this machine or on a Ray cluster. The chief is always this process."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.compat.ray import unannounced_deaths
from orchestrator.config.identity import modules_of
from orchestrator.config.schema import Config
from orchestrator.errors import UserError
from orchestrator.runtime.cluster.environment import environment
from orchestrator.runtime.cluster.remote import live_nodes
from orchestrator.runtime.cluster.session import connect, is_cluster
from orchestrator.runtime.devices import claims, discovery, runtime
from orchestrator.runtime.devices.budget import usable_cores
from orchestrator.runtime.devices.gpu import Gpu
from orchestrator.terminal import count, note, warn

_READY_S = 10


@dataclass(frozen=True)
class Room:
    """Bundle 0 of the placement `group` is the chief's."""

    ray: Any
    group: Any
    workers: int
    threads: int
    most_threads: int  # that each worker could have
    gpus: int  # of each worker

    def actor_options(self, rank: int) -> dict[str, Any]:
        strategy = self.ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self.group, rank)
        return {"num_cpus": 0, "num_gpus": self.gpus, "scheduling_strategy": strategy}


def threads_for_shards(config: Config, cores: int) -> int | None:
    """The thread count changes the bits, so with shards it must not depend on the number of workers."""
    return max(1, cores // config.trainer.shards) if config.trainer.shards else None


@contextlib.contextmanager
def find_room(config: Config, threads: int | None, may_shrink: bool) -> Iterator[Room]:
    """`threads` is each worker's, if that is settled. `may_shrink` allows fewer workers."""
    is_trial = runtime.state.assigned is not None  # its sweep has given it part of one machine
    if is_cluster(config.ray.address) and not is_trial:
        with connect(config.ray.address, modules=modules_of(config)) as ray, unannounced_deaths(ray):
            yield _on_cluster(ray, config, threads, may_shrink)
        return
    workers = config.device.workers
    with (
        _own_cards(config) as cards,
        environment(discovery.mask_for(cards) if cards else {}),
        connect(cores=workers, gpus=len(cards), stays_here=True) as ray,
        unannounced_deaths(ray),
    ):
        group = ray.util.placement_group([{"CPU": 1, "GPU": int(bool(cards))}] * workers)
        share = max(1, usable_cores() // workers)
        yield Room(ray, group, workers, threads or share, share, int(bool(cards)))


@contextlib.contextmanager
def _own_cards(config: Config) -> Iterator[Sequence[Gpu]]:
    device = config.device
    cards = discovery.visible_gpus() if device.may_use_gpu else []
    if runtime.state.assigned is not None:
        yield [card for card in cards if card.mask_entry in runtime.state.assigned]
        return
    offered = claims.candidates(cards, device.select) if cards else []
    if (offered or device.needs_gpu) and len(offered) < device.workers:
        raise UserError(
            f"device.workers={device.workers} needs a GPU for each, and there are {len(offered)}.\n"
            "Lower it, pass ray.address for a cluster, or pass device=cpu."
        )
    if not offered:
        yield []
        return
    with claims.claim(offered, least=device.workers, most=device.workers) as claimed:
        yield claimed


def _on_cluster(ray: Any, config: Config, threads: int | None, may_shrink: bool) -> Room:
    device, shards = config.device, config.trainer.shards
    if device.select is not None:
        raise UserError("device.select does not apply on a Ray cluster, where Ray chooses the GPUs.")
    has_noted = False
    most = device.workers
    while True:
        nodes = {node["NodeID"]: node for node in live_nodes(ray)}
        home = _home_node(nodes, ray.get_runtime_context().get_node_id())
        resources = [node["Resources"] for node in nodes.values()]
        gpus = int(device.needs_gpu or (device.may_use_gpu and any(each.get("GPU") for each in resources)))
        if not _slots(home["Resources"], threads or 1, gpus):
            raise UserError(
                f"The chief trains where the command runs, and Ray has no {'GPU' if gpus else 'core'} for it "
                "on this node.\nRun the command on one of the nodes that train."
            )
        room_for = sum(_slots(each, threads or 1, gpus) for each in resources)
        if room_for < device.workers and not may_shrink:
            each_takes = count(threads or 1, "core") + " and a GPU" * gpus
            raise UserError(
                f"The cluster has room for {count(room_for, 'worker')} of {each_takes}, and "
                f"device.workers is {device.workers}.\nLower it or device.threads, or add nodes."
            )
        workers = max(size for size in range(1, min(most, room_for) + 1) if (shards or size) % size == 0)
        share = max(
            each
            for each in range(1, int(home["Resources"]["CPU"]) + 1)
            if sum(_slots(held, each, gpus) for held in resources) >= workers
        )
        at_home = [{"ray.io/node-id": home["NodeID"]}] + [{}] * (workers - 1)
        bundles = [{"CPU": threads or share, "GPU": gpus}] * workers
        group = ray.util.placement_group(bundles, "PACK" if gpus else "SPREAD", bundle_label_selector=at_home)
        if group.wait(_READY_S):
            if workers < device.workers:
                warn(f"the cluster now has room for {workers} of the {device.workers} workers.")
            return Room(ray, group, workers, threads or share, share, gpus)
        ray.util.remove_placement_group(group)
        # A frozen node may keep its place in the cluster for minutes.
        most = max(1, workers - 1) if may_shrink else most
        if not (may_shrink or has_noted):
            note("Waiting for room. Other jobs are holding the cluster's cores or GPUs.")
            has_noted = True


def _home_node(nodes: dict[str, Any], own_id: str) -> Any:
    """A machine may have a head node without cores beside the one that trains."""
    here = [
        node for node in nodes.values() if node["NodeManagerAddress"] == nodes[own_id]["NodeManagerAddress"]
    ]
    return max(here, key=lambda node: (bool(node["Resources"].get("CPU")), node["NodeID"] == own_id))


def _slots(resources: dict[str, float], cores: int, gpus: int) -> int:
    by_cores = int(resources.get("CPU", 0)) // cores
    return min(by_cores, int(resources.get("GPU", 0))) if gpus else by_cores
