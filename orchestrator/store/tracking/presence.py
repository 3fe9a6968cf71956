"""Keep a second machine out of a store on a drive, where no lock reaches from one machine to another."""

import contextlib
import functools
import socket
import threading
import time
from pathlib import Path
from typing import Any

from orchestrator.errors import UserError
from orchestrator.files import read_versioned, write_versioned
from orchestrator.store.tracking.store import STALE_AFTER_S
from orchestrator.terminal import note

FORMAT = 1
_BEAT_EVERY_S = 5.0


@functools.cache
def announce(pending: Path) -> None:
    """From now on, write this machine's heartbeat whenever the folder `pending` lists an open run."""

    def beat() -> None:
        while True:
            time.sleep(_BEAT_EVERY_S)
            with contextlib.suppress(OSError):
                if any(pending.iterdir()):
                    heartbeat = {"host": socket.gethostname(), "time": time.time()}
                    write_versioned(heartbeat_file(pending), FORMAT, heartbeat)

    threading.Thread(target=beat, name="orchestrator-mirror", daemon=True).start()


def refuse_if_used_elsewhere(pending: Path, store_folder: Path) -> None:
    """Raise `UserError` if another machine's heartbeat goes on."""
    first = _last_heartbeat(pending)
    if not first or first["host"] == socket.gethostname() or not any(pending.glob("*")):
        return
    wait_s = min(STALE_AFTER_S, first["time"] + STALE_AFTER_S - time.time())
    if wait_s <= 0:
        return
    note(f"{first['host']} has just used this store. Waiting up to {wait_s:.0f} s for its heartbeat.")
    deadline = time.monotonic() + wait_s
    while time.monotonic() < deadline:
        time.sleep(0.2)
        latest = _last_heartbeat(pending) or first
        if latest != first and latest["host"] != socket.gethostname():
            raise UserError(
                f"{latest['host']} is training in {store_folder}, which only one machine can use at a time.\n"
                "Stop it there, or give each machine a folder of its own, or use a tracking server."
            )


def heartbeat_file(pending: Path) -> Path:
    return pending.with_suffix(".heartbeat")


def _last_heartbeat(pending: Path) -> dict[str, Any] | None:
    try:
        return read_versioned(heartbeat_file(pending), FORMAT)
    except (OSError, ValueError):
        return None
