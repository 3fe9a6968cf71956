"""A pool of workers sized for a sweep, on this machine or on a cluster that has passed its checks."""

import contextlib
import functools
import os
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from orchestrator.config.placement import DeviceSettings
from orchestrator.config.schema import Config
from orchestrator.errors import UserError
from orchestrator.files import workspace
from orchestrator.jobs.spec import JobSpec
from orchestrator.jobs.sweeps import job
from orchestrator.jobs.sweeps.pool import Pool, PoolJob
from orchestrator.jobs.sweeps.shipping import trial_with_its_code
from orchestrator.runtime.cluster import ray_job
from orchestrator.runtime.cluster.connection import is_cluster
from orchestrator.runtime.cluster.remote import on_every_node, require_shared_locks, require_shared_storage
from orchestrator.runtime.devices.process_state import state
from orchestrator.runtime.placement.machines import Machines, describe, joined_cluster
from orchestrator.runtime.placement.trials import Demand, demand_of, this_machine
from orchestrator.runtime.placement.workers import threads_for_shards
from orchestrator.runtime.subprocesses.process import require_posix
from orchestrator.store.tracking.drive import DriveStore
from orchestrator.store.tracking.store import Store
from orchestrator.terminal import note
from orchestrator.workloads.registry import workload_of


class PlannedRuns(Protocol):
    """The runs to find room for: a sweep's trials, or a cross-validation's folds."""

    @property
    def shared(self) -> Config:
        """Return a config with the settings that are the same in all."""

    @property
    def checked(self) -> list[Config]:
        """Return enough of their configs to show every device and data set."""

    @property
    def size(self) -> int: ...

    def modules(self) -> dict[str, Path]: ...


class Capacity:
    """The pool, with what each kind of trial takes of it."""

    def __init__(self, plan: PlannedRuns, machines: Machines) -> None:
        self._plan = plan
        self._machines = machines
        self._demands: dict[str, Demand] = {}
        # A cluster's workers have an environment of their own, and need the server's credentials.
        variables = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_")}
        variables |= ray_job.worker_variables()
        # A worker starts in its node's copy of a Ray Job's folder.
        folder = ray_job.within_package(Path.cwd()) or Path.cwd()
        trains_here = not workload_of(plan.shared).owns_process
        warm_up = functools.partial(job.warm_up, folder, variables, trains_here, state.owns_onednn_switch)
        # Locally, trials reserve no CPUs from Ray, so that tasks that prepare data can still be scheduled.
        self.pool = Pool(machines.ray, machines.nodes, warm_up, reserve_cpus=not machines.local)
        self.slots = max(self.demand(config.device).slots(machines.nodes()) for config in plan.checked)

    def place(self, request: JobSpec, store: Store, earlier_threads: int | None) -> PoolJob:
        """Return the request as a job, with its share of the cores and the store's whole address."""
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
        if request.code and ray_job.within_package(request.code):
            return PoolJob(request.number, demand, trial_with_its_code(placed))
        return PoolJob(request.number, demand, functools.partial(job.run_trial, placed))

    def demand(self, device: DeviceSettings, earlier_threads: int | None = None) -> Demand:
        key = repr(device)
        if key not in self._demands:
            parallel = self._plan.shared.search.parallel
            self._demands[key] = demand_of(device, self._machines.nodes(), self._plan.size, parallel)
        demand = self._demands[key]
        if not device.threads and earlier_threads not in (None, demand.threads):
            with contextlib.suppress(UserError):  # the machines no longer have that many cores
                return self.demand(replace(device, threads=earlier_threads))
        return demand


@contextlib.contextmanager
def open_capacity(plan: PlannedRuns, store: Store) -> Iterator[Capacity]:
    if workload_of(plan.shared).owns_process:
        require_posix("A sweep over a script")
    if is_cluster(plan.shared.ray.address):
        opening = _checked_cluster(plan, store)
    else:
        devices = {repr(config.device): config.device for config in plan.checked}
        opening = this_machine(list(devices.values()), plan.size, plan.shared.search.parallel)
    with opening as machines:
        capacity = Capacity(plan, machines)
        with contextlib.closing(capacity.pool):
            if machines.local:
                # They import TensorFlow while this process opens the store and prepares the data.
                capacity.pool.prestart(capacity.demand(plan.shared.device), plan.size)
            yield capacity


@contextlib.contextmanager
def _checked_cluster(plan: PlannedRuns, store: Store) -> Iterator[Machines]:
    """Join a cluster whose nodes reach the store and the data. A Ray or Slurm job may share a local store."""
    address = plan.shared.ray.address
    has_server = urlsplit(store.uri).scheme in ("http", "https")
    needs_server = isinstance(store, DriveStore) or (address and not ray_job.address())
    if needs_server and not has_server:
        raise UserError(
            "A sweep on a Ray cluster needs a tracking server that all nodes reach.\n"
            "Start `mlflow server`, and pass tracking.uri=http://HOST:PORT."
        )
    store.check()
    with joined_cluster(plan.shared, plan.modules()) as machines:
        ray = machines.ray
        if has_server:
            _require_server(ray, store.uri)
        if ray_job.address():
            note(f"Trials use this Ray Job's cluster: {describe(machines.nodes())}.")
        elif not address:
            note(f"Trials use this Slurm job: {describe(machines.nodes())}.")
        if ray_job.within_package(store.home):
            if plan.shared.search.kind == "pbt":  # members take each other's checkpoints there
                require_shared_storage(ray, [store.home])
        elif not (address and has_server):
            require_shared_storage(ray, [store.home])
            require_shared_locks(ray, store.home)
        _require_data(ray, plan.checked)
        yield machines


def _require_data(ray: Any, configs: Sequence[Config]) -> None:
    folders = {workspace()}
    named: set[Path] = set()
    for config in configs:
        data = config.data
        if data.cache_dir:
            folders.add(Path(data.cache_dir))
        named.update(Path(path) for path in (data.path, data.validation_path, data.test_path) if path)
    # An address or a pattern is not a path to look for.
    inputs = [path for path in named if path.exists() and not ray_job.within_package(path)]
    # Each node has its own copy of a Ray Job's folder, and prepares the data there.
    shared = [folder for folder in sorted(folders) if not ray_job.within_package(folder)]
    require_shared_storage(ray, shared, inputs)


def _require_server(ray: Any, uri: str) -> None:
    address = urlsplit(uri)
    server = address._replace(netloc=address.netloc.rpartition("@")[2]).geturl().rstrip("/")

    def failure() -> str | None:
        try:
            urllib.request.urlopen(f"{server}/health", timeout=5).close()
        except urllib.error.HTTPError:
            pass  # even an error status shows that the server can be reached
        except OSError as error:
            return str(error)
        return None

    for node, reason in on_every_node(ray, failure):
        if reason:
            raise UserError(
                f"The Ray node {node} cannot reach the tracking server {server}: {reason}\n"
                "Start the server on an address that all nodes reach, and pass that as tracking.uri."
            )
