"""The background threads that keep MLflow up to date, so that a slow or dead server never holds up a run."""

import threading
import time
from collections.abc import Callable

from orchestrator.store.tracking import tags
from orchestrator.store.tracking.delivery import Delivery, RunLost
from orchestrator.store.tracking.store import Store, describe
from orchestrator.terminal import note, warn

SEND_EVERY_S = 5.0
HEARTBEAT_EVERY_S = 4.0
# A run waits for an upload of any length, but only this long for a server that answers nothing.
LONGEST_SILENCE_S = 30.0
_ANNOUNCE_WAIT_S = 10.0


class Mirror:
    """One thread delivers everything in order. For a server, two more send metrics and heartbeats."""

    def __init__(self, store: Store, run_id: str, delivery: Delivery) -> None:
        self.lost: RunLost | None = None
        self._store = store
        self._run_id = run_id
        self._delivery = delivery
        self._changed = threading.Condition()
        self._asked = 1  # the number of the last request to send
        self._tried = 0  # and of the last that has its outcome
        self._failing = False
        self._closed = threading.Event()
        self._answered_at = time.monotonic()
        self._start(self._send_until_closed)
        if store.is_remote:
            self._start(self._repeat, self._beat, HEARTBEAT_EVERY_S)
            self._start(self._repeat, delivery.send_records, SEND_EVERY_S)

    def flush(self, wait_s: float | None = None) -> bool:
        """Send now, and wait for the outcome. Returns whether MLflow has everything."""
        started = time.monotonic()
        has_announced = False
        with self._changed:
            self._asked += 1
            self._changed.notify_all()
            while not self._changed.wait_for(lambda: self._tried == self._asked or self.lost, 0.1):
                now = time.monotonic()
                is_silent = self._store.is_remote and now - self._answered_at > LONGEST_SILENCE_S
                if is_silent or (wait_s is not None and now - started > wait_s):
                    return False
                if now - started > _ANNOUNCE_WAIT_S and not has_announced:
                    note(
                        "Waiting for MLflow. After Ctrl-C, the next command in this folder delivers the rest."
                    )
                    has_announced = True
            return not self._failing and not self.lost

    def close(self) -> None:
        self._delivery.is_cancelled = True
        self._closed.set()
        with self._changed:
            self._changed.notify_all()

    def _start(self, work: Callable[..., None], *arguments: object) -> None:
        threading.Thread(target=work, args=arguments, name="orchestrator-mirror", daemon=True).start()

    def _send_until_closed(self) -> None:
        while not self._closed.is_set() and not self.lost:
            asked = self._asked
            started = time.monotonic()
            self._send()
            with self._changed:
                self._tried = asked
                if self._failing and time.monotonic() - started > SEND_EVERY_S:
                    # Requests made during a hung call share its result, and do not each wait as long.
                    self._tried = self._asked
                self._changed.notify_all()
                self._changed.wait_for(
                    lambda: self._asked != self._tried or self._closed.is_set(), SEND_EVERY_S
                )

    def _send(self) -> None:
        try:
            self._delivery.send()
        except RunLost as error:
            self.lost = error
        except Exception as error:  # whatever went wrong, the journal has it all and training goes on
            if not self._failing and not self._closed.is_set():
                warn(
                    "MLflow is not taking this run's records; they are kept on disk until it does. "
                    f"({describe(error)})"
                )
            self._failing = True
        else:
            if self._failing:
                note("MLflow is back, and up to date.")
            self._failing = False

    def _repeat(self, work: Callable[[], object], every_s: float) -> None:
        while not self._closed.wait(every_s) and not self.lost:
            try:
                work()
            except RunLost as error:
                self.lost = error
            except Exception:
                continue  # the thread that delivers everything reports an outage

    def _beat(self) -> None:
        self._delivery.check_owner()
        self._answered_at = time.monotonic()
        self._store.client.set_tag(self._run_id, tags.HEARTBEAT, f"{time.time():.1f}", synchronous=True)
