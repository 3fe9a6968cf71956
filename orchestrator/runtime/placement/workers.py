"""Find room for a run's workers on this machine or on a Ray cluster. The chief is always this process."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.compat.ray import unannounced_deaths
from orchestrator.config.identity import modules_of
from orchestrator.config.placement import DeviceSettings
from orchestrator.config.schema import Config
from orchestrator.errors import UserError
from orchestrator.runtime.cluster.connection import is_cluster
from orchestrator.runtime.cluster.remote import live_nodes
from orchestrator.runtime.devices import claims, discovery
from orchestrator.runtime.devices.budget import usable_cores
from orchestrator.runtime.devices.gpu import Gpu
from orchestrator.runtime.devices.process_state import state
from orchestrator.runtime.placement.machines import (
    Node,
    gpus_per_process,
    joined_cluster,
    local_machine,
    total_slots,
)
from orchestrator.terminal import count, note, warn

_READY_S = 10


@dataclass(frozen=True)
class PlacementGroup:
    """The resources that Ray holds for a team. Bundle 0 of `group` is the chief's."""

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
    """Return a count that does not depend on the number of workers, since the threads change the bits."""
    if not config.trainer.shards:
        return None
    return max(1, cores // config.trainer.shards)


@contextlib.contextmanager
def place_workers(config: Config, threads: int | None, may_shrink: bool) -> Iterator[PlacementGroup]:
    """Hold room for the team. `threads` is each worker's, if fixed. `may_shrink` allows fewer workers."""
    # A trial's sweep has given it part of one machine.
    if is_cluster(config.ray.address) and not state.is_worker:
        with joined_cluster(config, modules_of(config)) as machines, unannounced_deaths(machines.ray):
            yield _on_cluster(machines.ray, config, threads, may_shrink)
        return
    workers = config.device.workers
    with (
        _own_cards(config.device) as cards,
        local_machine(workers, cards) as machines,
        unannounced_deaths(machines.ray),
    ):
        gpus = min(1, len(cards))
        group = machines.ray.util.placement_group([{"CPU": 1, "GPU": gpus}] * workers)
        share = max(1, usable_cores() // workers)
        yield PlacementGroup(machines.ray, group, workers, threads or share, share, gpus)


def _own_cards(device: DeviceSettings) -> contextlib.AbstractContextManager[Sequence[Gpu]]:
    cards = discovery.gpus_for(device)
    if state.is_worker:
        return contextlib.nullcontext(state.assigned_among(cards))
    offered = claims.candidates(cards, device.select)
    if (offered or device.needs_gpu) and len(offered) < device.workers:
        raise UserError(
            f"device.workers={device.workers} needs a GPU for each, and there are {len(offered)}.\n"
            "Lower it, pass ray.address for a cluster, or pass device=cpu."
        )
    return claims.claim(offered, least=device.workers, most=device.workers)


def _on_cluster(ray: Any, config: Config, threads: int | None, may_shrink: bool) -> PlacementGroup:
    wanted = config.device.workers
    most = wanted
    has_noted = False
    while True:
        ray_nodes = live_nodes(ray)
        nodes = [Node.of(node) for node in ray_nodes]
        home = _home_node(ray_nodes, ray.get_runtime_context().get_node_id())
        gpus = int(gpus_per_process(config.device, nodes))
        _require_room(Node.of(home), nodes, threads or 1, gpus, wanted, may_shrink)

        workers = min(most, total_slots(nodes, threads or 1, gpus))
        while config.trainer.shards and config.trainer.shards % workers:
            workers -= 1
        share = Node.of(home).cores
        while total_slots(nodes, share, gpus) < workers:
            share -= 1

        at_home = [{"ray.io/node-id": home["NodeID"]}] + [{}] * (workers - 1)
        bundles = [{"CPU": threads or share, "GPU": gpus}] * workers
        group = ray.util.placement_group(bundles, "PACK" if gpus else "SPREAD", bundle_label_selector=at_home)
        if group.wait(_READY_S):
            if workers < wanted:
                warn(f"the cluster now has room for {workers} of the {wanted} workers.")
            return PlacementGroup(ray, group, workers, threads or share, share, gpus)
        ray.util.remove_placement_group(group)
        if may_shrink:
            most = max(1, workers - 1)  # a frozen node may keep its place in the cluster for minutes
        elif not has_noted:
            note("Waiting for room. Other jobs are holding the cluster's cores or GPUs.")
            has_noted = True


def _require_room(
    home: Node, nodes: Sequence[Node], cores: int, gpus: int, workers: int, may_shrink: bool
) -> None:
    lacking = "core"
    each_takes = count(cores, "core")
    if gpus:
        lacking = "GPU"
        each_takes += " and a GPU"
    if not home.slots(cores, gpus):
        raise UserError(
            f"The chief trains where the command runs, and Ray has no {lacking} for it "
            "on this node.\nRun the command on one of the nodes that train."
        )
    room = total_slots(nodes, cores, gpus)
    if room < workers and not may_shrink:
        raise UserError(
            f"The cluster has room for {count(room, 'worker')} of {each_takes}, and "
            f"device.workers is {workers}.\nLower it or device.threads, or add nodes."
        )


def _home_node(nodes: list[dict[str, Any]], own_id: str) -> dict[str, Any]:
    """Return the chief's node. Its machine may have a head node without cores beside the one that trains."""
    address = next(node["NodeManagerAddress"] for node in nodes if node["NodeID"] == own_id)
    here = [node for node in nodes if node["NodeManagerAddress"] == address]
    return max(here, key=lambda node: (Node.of(node).cores > 0, node["NodeID"] == own_id))
