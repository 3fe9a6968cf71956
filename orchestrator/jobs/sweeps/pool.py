"""Warm workers on Ray, and the jobs that wait for them."""

import functools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from orchestrator.errors import RunFailed
from orchestrator.jobs.sweeps.worker import DriverLink, Ended, Worker, WorkerEvent
from orchestrator.runtime.placement.trials import Demand, Node, describe
from orchestrator.terminal import note

# A process grows with each model that it builds, and a new worker costs seconds of imports.
MOST_GROWTH_BYTES = 300_000_000
MOST_FAILED_STARTS = 3
PATIENCE_SECONDS = 20


@dataclass(frozen=True)
class PoolJob:
    number: int
    demand: Demand
    function: Callable[[DriverLink], Any]


@dataclass(frozen=True)
class Started:
    pass


@dataclass(frozen=True)
class Died:
    reason: str


@dataclass(eq=False)
class _Slot:
    demand: Demand
    actor: Any
    call: Any  # the open call; None when idle
    job: PoolJob | None = None
    answer: Any = None
    first_memory: int | None = None


class Pool:
    """A job is given only to a worker that is ready, so one that Ray cannot place holds nothing up."""

    def __init__(
        self,
        ray: Any,
        nodes: Callable[[], Sequence[Node]],
        warm_up: Callable[[str | None], None],
        reserve_cpus: bool,
    ) -> None:
        self.stopping = False
        self.time_up = False
        self.keeps_idle_workers = False  # for jobs that come in rounds
        self._ray = ray
        self._find_nodes = nodes
        self._warm_up = warm_up
        self._reserve_cpus = reserve_cpus
        self._actor_class = ray.remote(Worker)
        self._slots: list[_Slot] = []
        self._waiting: dict[Demand, deque[PoolJob]] = defaultdict(deque)
        self._failed_starts = 0
        self._nodes = nodes()
        self._nodes_at = self._active_at = time.monotonic()
        self._said_waiting = False

    @property
    def running(self) -> int:
        return sum(slot.job is not None for slot in self._slots)

    @property
    def waiting(self) -> int:
        return sum(map(len, self._waiting.values()))

    @property
    def has_room(self) -> bool:
        """Whether the jobs so far leave part of the machines unused."""
        busy = sum(self._share(slot.demand) for slot in self._slots if slot.job)
        return busy + sum(self._share(demand) * len(jobs) for demand, jobs in self._waiting.items()) < 1

    def submit(self, job: PoolJob, first: bool = False) -> None:
        if first:
            self._waiting[job.demand].appendleft(job)
        else:
            self._waiting[job.demand].append(job)

    def wind_down(self) -> None:
        """Drop the jobs that wait, and ask those that run to finish with what they have."""
        self.time_up = True
        self._waiting.clear()

    def prestart(self, demand: Demand, count: int) -> None:
        for _ in range(min(count, demand.slots(self._nodes))):
            self._add_worker(demand)

    def answer(self, job: PoolJob, answer: Any) -> None:
        """Answer the question that `events` has just yielded."""
        next(slot for slot in self._slots if slot.job is job).answer = answer

    def events(self) -> Iterator[tuple[PoolJob, Started | Died | WorkerEvent]]:
        """Start what can start, then wait briefly for what happens."""
        if not self.stopping:
            yield from self._start_jobs()
            self._watch_nodes()
            self._fit_workers()
        open_calls = {slot.call: slot for slot in self._slots if slot.call is not None}
        if not open_calls:
            time.sleep(0.2)
            return
        self._ray.wait(list(open_calls), timeout=0.5)
        for call in self._ray.wait(list(open_calls), num_returns=len(open_calls), timeout=0)[0]:
            yield from self._collect(open_calls[call])

    def close(self) -> None:
        for slot in list(self._slots):
            self._retire(slot)

    def _start_jobs(self) -> Iterator[tuple[PoolJob, Started]]:
        for slot in self._slots:
            if slot.call is None and self._waiting[slot.demand]:
                job = slot.job = self._waiting[slot.demand].popleft()
                yield job, Started()
                slot.call = slot.actor.start.remote(job.function)

    def _fit_workers(self) -> None:
        """End the workers that no job waits for, which frees their devices, and start the missing ones."""
        for slot in list(self._slots):
            is_wanted = self._waiting[slot.demand] or (self.keeps_idle_workers and not self.waiting)
            if slot.job is None and not is_wanted and (slot.call is None or self.has_room):
                self._retire(slot)
        for demand, jobs in self._waiting.items():
            starting = sum(slot.demand == demand and slot.job is None for slot in self._slots)
            for _ in range(min(len(jobs), demand.slots(self._nodes)) - starting):
                if sum(self._share(slot.demand) for slot in self._slots) + self._share(demand) <= 1:
                    self._add_worker(demand)

    def _collect(self, slot: _Slot) -> Iterator[tuple[PoolJob, Died | WorkerEvent]]:
        job = slot.job
        call = slot.call
        slot.call = None
        slot.answer = None
        try:
            events = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            self._retire(slot)
            if job:
                yield job, Died(_reason(error))
            else:
                self._count_failed_start(error)
            return
        if job is None:
            self._failed_starts = 0
            return
        for item in events:
            if isinstance(item, Ended):
                self._release(slot, item)
            yield job, item
        if slot.job:
            slot.call = slot.actor.poll.remote(slot.answer, self.stopping, self.time_up)

    def _release(self, slot: _Slot, end: Ended) -> None:
        slot.job = None
        slot.first_memory = slot.first_memory or end.memory
        # After an error, a GPU's context may be unusable.
        if end.memory - slot.first_memory > MOST_GROWTH_BYTES or (end.error and slot.demand.gpus):
            self._retire(slot)

    def _add_worker(self, demand: Demand) -> None:
        cpus = demand.cpus if self._reserve_cpus else 0
        actor = self._actor_class.options(num_cpus=cpus, num_gpus=demand.gpus).remote()
        warm_up = functools.partial(self._warm_up, demand.kernels)
        self._slots.append(_Slot(demand, actor, actor.warm_up.remote(warm_up)))

    def _retire(self, slot: _Slot) -> None:
        self._slots.remove(slot)
        self._ray.kill(slot.actor)

    def _share(self, demand: Demand) -> Fraction:
        return Fraction(1, max(1, demand.slots(self._nodes)))

    def _count_failed_start(self, error: Exception) -> None:
        self._failed_starts += 1
        if self._failed_starts >= MOST_FAILED_STARTS + len(self._slots) and not self.stopping:
            raise RunFailed(
                f"Workers keep failing as they start: {error}\n"
                "Run `python -m orchestrator doctor` on their machine."
            )

    def _watch_nodes(self) -> None:
        now = time.monotonic()
        if now - self._nodes_at > 2:
            self._nodes = self._find_nodes()
            self._nodes_at = now
        if self.running or not self.waiting:
            self._active_at = now
        elif now - self._active_at > PATIENCE_SECONDS:
            if not any(jobs and demand.slots(self._nodes) for demand, jobs in self._waiting.items()):
                raise RunFailed(
                    f"No machine can run the remaining trials. There is {describe(self._nodes)}.\n"
                    "Bring the lost nodes back, then run the same command again."
                )
            if self._reserve_cpus and not self._said_waiting:
                self._said_waiting = True
                note("Waiting for workers. Other jobs may be holding the cluster's cores or GPUs.")


def _reason(error: Exception) -> str:
    text = str(error).casefold()
    if "low on memory" in text or type(error).__name__ == "OutOfMemoryError":
        return "the machine ran out of memory"
    if "node has died" in text or "node was" in text:
        return "its node was lost"
    return "its worker died"
