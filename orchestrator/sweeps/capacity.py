"""A sweep's machines and workers, sized for its plan."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from orchestrator.config.placement import DeviceSettings
from orchestrator.errors import UserError
from orchestrator.sweeps import job, machines
from orchestrator.sweeps.placement import Demand, demand_of
from orchestrator.sweeps.plan import SweepPlan
from orchestrator.sweeps.pool import Pool
from orchestrator.tracking.store import Store


class Capacity:
    """The pool, with what each kind of trial takes of it."""

    def __init__(self, plan: SweepPlan, found: machines.Machines) -> None:
        self._plan, self._machines = plan, found
        self._demands: dict[str, Demand] = {}
        # A cluster's workers have an environment of their own, and need the server's credentials.
        settings = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW_")}
        warm_up = functools.partial(job.warm_up, Path.cwd(), settings)
        # Locally, trials reserve no CPUs from Ray, so that tasks that prepare data can still be scheduled.
        self.pool = Pool(found.ray, found.nodes, warm_up, reserve_cpus=not found.local)
        self.slots = max(self.demand(config.device).slots(found.nodes()) for config in plan.checked)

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
def open_capacity(plan: SweepPlan, store: Store) -> Iterator[Capacity]:
    if plan.shared.ray.address:
        opening = machines.cluster(plan.shared, store, plan.modules())
    else:
        devices = list({repr(config.device): config.device for config in plan.checked}.values())
        opening = machines.this_machine(devices, plan.size, plan.shared.search.parallel)
    with opening as found:
        machines.require_storage(found, plan.checked)
        capacity = Capacity(plan, found)
        with contextlib.closing(capacity.pool):
            if found.local:
                # They import TensorFlow while this process opens the store and prepares the data.
                capacity.pool.prestart(capacity.demand(plan.shared.device), plan.size)
            yield capacity
