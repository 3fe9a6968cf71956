"""The Ray that a sweep runs on, this machine or a checked cluster, and a pool of workers sized for it."""

import contextlib
import functools
import itertools
import math
import os
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from orchestrator.config.placement import DeviceSettings
from orchestrator.config.schema import Config
from orchestrator.errors import UserError
from orchestrator.files import workspace
from orchestrator.jobs.sweeps import job
from orchestrator.jobs.sweeps.pool import Pool, PoolJob
from orchestrator.jobs.sweeps.shipping import trial_with_its_code
from orchestrator.runtime.cluster import ray_job
from orchestrator.runtime.cluster.environment import environment
from orchestrator.runtime.cluster.remote import on_every_node, require_shared_locks, require_shared_storage
from orchestrator.runtime.cluster.session import connect, is_cluster
from orchestrator.runtime.devices import claims, discovery, runtime
from orchestrator.runtime.devices.advice import why_no_gpu
from orchestrator.runtime.devices.budget import usable_cores, usable_memory
from orchestrator.runtime.devices.gpu import Gpu
from orchestrator.runtime.devices.memory import memory_cap
from orchestrator.runtime.devices.probe import probe_tensorflow
from orchestrator.runtime.placement.trials import Demand, Node, cluster_nodes, demand_of, describe
from orchestrator.runtime.placement.workers import threads_for_shards
from orchestrator.runtime.subprocesses.process import require_posix
from orchestrator.store.tracking.drive import DriveStore
from orchestrator.store.tracking.store import Store
from orchestrator.terminal import note, warn


class Workload(Protocol):
    """The runs to find room for: a sweep's trials, or a cross-validation's folds."""

    @property
    def shared(self) -> Config:
        """For the settings that are the same in all."""

    @property
    def checked(self) -> list[Config]:
        """Enough of their configs to show every device and data set."""

    @property
    def size(self) -> int: ...

    def modules(self) -> dict[str, Path]: ...


@dataclass(frozen=True)
class Machines:
    ray: Any
    local: Node | None

    def nodes(self) -> list[Node]:
        return [self.local] if self.local else cluster_nodes(self.ray)


@contextmanager
def this_machine(devices: Sequence[DeviceSettings], trials: int, parallel: int | None) -> Iterator[Machines]:
    """Start a local Ray with as many GPUs as these trials can fill."""
    with_gpu = [device for device in devices if device.may_use_gpu]
    offered = _usable_gpus(with_gpu) if with_gpu else []
    whole = Node(usable_cores(), len(offered), usable_memory())
    demands = [demand_of(device, [whole], trials, parallel) for device in devices]
    # Without a count, multi_gpu takes the cards that are free, as a single run does.
    counts = (device.gpus or (2 if device.kind == "multi_gpu" else 1) for device in with_gpu)
    least = min(len(offered), math.ceil(max(counts, default=0)))
    most = max(math.ceil(demand.gpus * min(trials, demand.slots([whole]))) for demand in demands)
    with ExitStack() as stack:
        cards = stack.enter_context(claims.claim(offered, least=least, most=most)) if most else []
        for card, device in itertools.product(cards, with_gpu):
            memory_cap(card, device.gpus or 1)  # refuses a share that is too small, once for all trials
        if cards:
            note(f"Trials use {', '.join(map(str, cards))}.")
        with environment(discovery.mask_for(cards) if cards else {}):
            ray = stack.enter_context(connect(cores=whole.cores, gpus=len(cards)))
            yield Machines(ray, Node(whole.cores, len(cards), whole.memory))


@contextmanager
def cluster(config: Config, store: Store, modules: Mapping[str, Path]) -> Iterator[Machines]:
    """Join the cluster at `ray.address`, or that of this Ray or Slurm job, which may share a local store."""
    has_server = urlsplit(store.uri).scheme in ("http", "https")
    is_in_ray_job = bool(ray_job.address())
    needs_server = isinstance(store, DriveStore) or (config.ray.address and not is_in_ray_job)
    if needs_server and not has_server:
        raise UserError(
            "A sweep on a Ray cluster needs a tracking server that all nodes reach.\n"
            "Start `mlflow server`, and pass tracking.uri=http://HOST:PORT."
        )
    if config.device.select is not None:
        raise UserError(
            "device.select does not apply on a Ray cluster, where Ray chooses the GPUs.\n"
            "Start each node with a visibility mask that leaves it the right ones."
        )
    store.check()
    with connect(config.ray.address, modules=modules) as ray:
        if has_server:
            _require_server(ray, store.uri)
        if is_in_ray_job:
            note(f"Trials use this Ray Job's cluster: {describe(cluster_nodes(ray))}.")
        elif not config.ray.address:
            note(f"Trials use this Slurm job: {describe(cluster_nodes(ray))}.")
        if not config.ray.address or not has_server:
            _require_shared_home(ray, store)
        yield Machines(ray, None)


def _require_shared_home(ray: Any, store: Store) -> None:
    if not ray_job.within_package(store.home):
        require_shared_storage(ray, [store.home])
        require_shared_locks(ray, store.home)


def require_storage(machines: Machines, configs: Sequence[Config]) -> None:
    if machines.local:
        return
    settings = [config.data for config in configs]
    caches = {Path(data.cache_dir) for data in settings if data.cache_dir}
    paths = (path for data in settings for path in (data.path, data.validation_path, data.test_path))
    named = {Path(path) for path in paths if path}
    # An address or a pattern is not a path to look for.
    inputs = [path for path in named if path.exists() and not ray_job.within_package(path)]
    # Each node has its own copy of a Ray Job's folder, and prepares the data there.
    folders = [folder for folder in (workspace(), *caches) if not ray_job.within_package(folder)]
    require_shared_storage(machines.ray, folders, inputs)


def _usable_gpus(devices: Sequence[DeviceSettings]) -> list[Gpu]:
    """The GPUs that TensorFlow can really use. It is asked only where there is a card or a plug-in."""
    gpus, build, log = discovery.visible_gpus(), {}, ""
    if discovery.all_cards() or discovery.has_plug_in():
        probe = probe_tensorflow()
        build, log = probe.build, probe.log
        gpus = gpus if gpus and probe.gpus else discovery.named_gpus(probe.gpus)
    if gpus:
        return claims.candidates(gpus, devices[0].select)
    advice = why_no_gpu(build, log)
    if any(device.needs_gpu for device in devices):
        raise UserError(f"This sweep needs a GPU. {advice}")
    if advice.has_gpu:
        warn(f"trials train on the CPU. {advice}")
    return []


def _require_server(ray: Any, uri: str) -> None:
    address = urlsplit(uri)
    server = address._replace(netloc=address.netloc.rpartition("@")[2]).geturl().rstrip("/")

    def failure() -> str | None:
        try:
            urllib.request.urlopen(f"{server}/health", timeout=5).close()
        except urllib.error.HTTPError:
            return None  # even an error status shows that the server can be reached
        except OSError as error:
            return str(error)
        return None

    for node, reason in on_every_node(ray, failure):
        if reason:
            raise UserError(
                f"The Ray node {node} cannot reach the tracking server {server}: {reason}\n"
                "Start the server on an address that all nodes reach, and pass that as tracking.uri."
            )


class Capacity:
    """The pool, with what each kind of trial takes of it."""

    def __init__(self, plan: Workload, found: Machines) -> None:
        self._plan, self._machines = plan, found
        self._demands: dict[str, Demand] = {}
        # A cluster's workers have an environment of their own, and need the server's credentials.
        settings = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_")}
        settings |= ray_job.worker_variables()
        # A worker starts in its node's copy of a Ray Job's folder.
        folder = ray_job.within_package(Path.cwd()) or Path.cwd()
        trains_here, may_choose = not plan.shared.script.path, runtime.state.owns_onednn_switch
        warm_up = functools.partial(job.warm_up, folder, settings, trains_here, may_choose)
        # Locally, trials reserve no CPUs from Ray, so that tasks that prepare data can still be scheduled.
        self.pool = Pool(found.ray, found.nodes, warm_up, reserve_cpus=not found.local)
        self.slots = max(self.demand(config.device).slots(found.nodes()) for config in plan.checked)

    def place(self, request: job.TrialRequest, store: Store, earlier_threads: int | None) -> PoolJob:
        """The request, with its share of the cores and the store's whole address."""
        config = request.config
        demand = self.demand(config.device, earlier_threads)
        threads = demand.threads
        if not config.device.threads:
            threads = threads_for_shards(config, threads * config.device.workers) or threads
        placed = replace(
            request,
            config=replace(
                config,
                device=replace(config.device, threads=threads),
                tracking=replace(config.tracking, uri=store.uri),
            ),
            overrides=[*request.overrides, f"device.threads={threads}"],
        )
        if ray_job.within_package(request.code):
            return PoolJob(request.number, demand, trial_with_its_code(placed))
        return PoolJob(request.number, demand, functools.partial(job.run_trial, placed))

    def demand(self, device: DeviceSettings, earlier_threads: int | None = None) -> Demand:
        if repr(device) not in self._demands:
            nodes, parallel = self._machines.nodes(), self._plan.shared.search.parallel
            self._demands[repr(device)] = demand_of(device, nodes, self._plan.size, parallel)
        demand = self._demands[repr(device)]
        if device.threads or earlier_threads in (None, demand.threads):
            return demand
        with contextlib.suppress(UserError):  # the machines no longer have that many cores
            return self.demand(replace(device, threads=earlier_threads))
        return demand


@contextlib.contextmanager
def open_capacity(plan: Workload, store: Store) -> Iterator[Capacity]:
    if plan.shared.script.path:
        require_posix("A sweep over a script")
    if is_cluster(plan.shared.ray.address):
        opening = cluster(plan.shared, store, plan.modules())
    else:
        devices = list({repr(config.device): config.device for config in plan.checked}.values())
        opening = this_machine(devices, plan.size, plan.shared.search.parallel)
    with opening as found:
        require_storage(found, plan.checked)
        if plan.shared.search.kind == "pbt" and ray_job.within_package(store.home):
            require_shared_storage(found.ray, [store.home])  # members take each other's checkpoints there
        capacity = Capacity(plan, found)
        with contextlib.closing(capacity.pool):
            if found.local:
                # They import TensorFlow while this process opens the store and prepares the data.
                capacity.pool.prestart(capacity.demand(plan.shared.device), plan.size)
            yield capacity
