"""The chief's watch over its followers, on a thread of its own, since a collective can block for ever."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from orchestrator.engine.workers.follower import Failure

TICK_S = 0.5
# A worker that is silent for this long is frozen. One that is this far behind the first to finish is stuck.
SILENCE_S = 30.0
_SLOWER_BY = 3


@dataclass(eq=False)
class Round:
    """One piece of work that all do at once. Its times are counted in ticks, which pause under Ctrl-Z."""

    calls: Mapping[int, Any]  # by rank
    is_chief_done: bool = False
    age_s: float = 0.0
    first_done_s: float | None = None
    answered: set[int] = field(default_factory=set)


class Watch:
    """Calls `on_loss(reason)`, which ends this process, when a worker has died or hangs.

    When a follower has had an error, it releases the chief from its collective.
    """

    def __init__(self, ray: Any, followers: Mapping[int, Any], on_loss: Callable[[str], NoReturn]) -> None:
        self.on_loss = on_loss
        self._ray = ray
        self._followers = followers
        self._rounds: set[Round] = set()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="orchestrator-watch", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def during(self, calls: Mapping[int, Any]) -> Iterator[Round]:
        work = Round(calls)
        self._rounds.add(work)
        try:
            yield work
        finally:
            self._rounds.discard(work)

    def answers(self, calls: Mapping[int, Any]) -> dict[int, Any]:
        """Wait for the followers' answers, by rank."""
        return {rank: self._answer(rank, call) for rank, call in calls.items()}

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _answer(self, rank: int, call: Any) -> Any:
        try:
            return self._ray.get(call)
        except self._ray.exceptions.RayTaskError:
            raise
        except self._ray.exceptions.RayError as error:
            if self._closed.is_set():
                raise
            if isinstance(error, self._ray.exceptions.OutOfMemoryError):
                self.on_loss(f"worker {rank} ran out of memory")
            self.on_loss(f"worker {rank} died")

    def _run(self) -> None:
        pings: dict[int, Any] = {}
        silent_s: dict[int, float] = {}
        while not self._closed.wait(TICK_S):
            for rank, follower in self._followers.items():
                if rank in pings and self._is_ready(pings[rank]):
                    self._answer(rank, pings.pop(rank))
                if rank not in pings:
                    pings[rank] = follower.ping.options(concurrency_group="health").remote()
                    silent_s[rank] = 0
                silent_s[rank] += TICK_S
                if silent_s[rank] > SILENCE_S:
                    self.on_loss(f"worker {rank} has not answered for {SILENCE_S:.0f} s")
            for work in list(self._rounds):
                self._review(work)

    def _review(self, work: Round) -> None:
        work.age_s += TICK_S
        has_finished = work.is_chief_done
        for rank, call in work.calls.items():
            if rank not in work.answered and self._is_ready(call):
                work.answered.add(rank)
                with contextlib.suppress(self._ray.exceptions.RayTaskError):  # the chief meets it too
                    answer = self._answer(rank, call)
                    has_finished |= answer is not False  # which a worker with no share gives at once
                    if isinstance(answer, Failure) and answer.code:
                        from orchestrator.compat.tensorflow_cluster import abort_collectives

                        abort_collectives()
        if work.first_done_s is None and has_finished:
            work.first_done_s = work.age_s
        if work.first_done_s and work.age_s > SILENCE_S + _SLOWER_BY * work.first_done_s:
            if not work.is_chief_done:
                self.on_loss("the chief hangs")
            if behind := work.calls.keys() - work.answered:
                self.on_loss(f"worker {min(behind)} hangs")

    def _is_ready(self, call: Any) -> bool:
        return bool(self._ray.wait([call], timeout=0)[0])
