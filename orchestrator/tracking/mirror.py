"""The background threads that keep MLflow up to date, so that a slow or dead server never holds up a run."""

import contextlib
import threading
import time
from collections.abc import Callable

from orchestrator.terminal import note, warn
from orchestrator.tracking import tags
from orchestrator.tracking.delivery import Delivery, RunLost
from orchestrator.tracking.store import Store, describe

SEND_EVERY_S = 5.0
HEARTBEAT_EVERY_S = 4.0


class Mirror:
    def __init__(self, store: Store, run_id: str, delivery: Delivery) -> None:
        self.lost: RunLost | None = None
        self._store, self._run_id, self._delivery = store, run_id, delivery
        self._changed = threading.Condition()
        self._asked, self._tried = 1, 0
        self._failing = False
        self._closed = threading.Event()
        self._start(self._send_until_closed)
        if not store.database:
            self._start(self._beat_until_closed)

    def flush(self, wait_s: float | None = None) -> bool:
        """Send now, and wait for the outcome. Returns whether MLflow has everything."""
        with self._changed:
            self._asked += 1
            self._changed.notify_all()
            tried = self._changed.wait_for(lambda: self._tried == self._asked or self.lost, wait_s)
            return bool(tried) and not self._failing and not self.lost

    def close(self) -> None:
        self._closed.set()
        with self._changed:
            self._changed.notify_all()

    def _start(self, work: Callable[[], None]) -> None:
        threading.Thread(target=work, name="orchestrator-mirror", daemon=True).start()

    def _send_until_closed(self) -> None:
        while not self._closed.is_set() and not self.lost:
            asked, started = self._asked, time.monotonic()
            self._send()
            has_hung = self._failing and time.monotonic() - started > SEND_EVERY_S
            with self._changed:
                # A hung call answers those who asked meanwhile too, or each would wait out one of its own.
                self._tried = self._asked if has_hung else asked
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

    def _beat_until_closed(self) -> None:
        while not self._closed.wait(HEARTBEAT_EVERY_S):
            with contextlib.suppress(Exception):  # the sender reports an outage
                try:
                    self._delivery.check_owner()
                except RunLost as error:
                    self.lost = error
                    return
                now = f"{time.time():.1f}"
                self._store.client.set_tag(self._run_id, tags.HEARTBEAT, now, synchronous=True)
