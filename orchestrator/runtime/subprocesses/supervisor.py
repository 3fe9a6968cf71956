"""Start a run's chief in a process of its own, and start it again whenever it or another worker is lost."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.errors import RunFailed, Stopped, UserError
from orchestrator.runtime.signals.stop import Stop
from orchestrator.runtime.subprocesses.process import (
    Attempts,
    Crashed,
    SubprocessOptions,
    current_parent,
    run_in_subprocess,
)
from orchestrator.terminal import warn

MOST_STARTS_AT_ONE_STEP = 8


def needs_supervisor(config: Config) -> bool:
    """Tell whether this process must leave the run to `supervised`."""
    if config.device.workers > 1 and sys.platform != "linux":
        raise UserError("device.workers needs Linux.\nUse one worker, or WSL2 on Windows.")
    return config.device.workers > 1 and current_parent() is None


def supervised(train: Callable[[], Any], stop_event: threading.Event | None = None, **options: Any) -> Any:
    """Call `train()` in the chief's process until it returns, or raises an error of its own.

    Args:
        train: It is pickled. Called again, it must continue the run that `restarted_run()` names.
        stop_event: Acts like a signal.
        options: The other arguments of `SubprocessOptions`.
    """
    attempts = Attempts()
    starts = 0
    with Stop(stop_event) as stop, stop.deferred():
        while True:
            step = attempts.step
            try:
                return run_in_subprocess(
                    train, SubprocessOptions(lambda: stop.requested, **options), attempts
                )
            except Stopped as saved:
                # The chief got another signal than this process did.
                raise Stopped(saved.message, stop.signal_number or saved.exit_status - 128) from None
            except Crashed as crash:
                stop.raise_if_requested()
                attempts.count += 1
                if attempts.step > step:
                    starts = 0
                starts += 1
                if starts >= MOST_STARTS_AT_ONE_STEP:
                    raise RunFailed(
                        f"The workers were lost {starts} times before they reached a new checkpoint. "
                        f"The last time, {crash}.\nCheck the machines, then run the same command again."
                    ) from None
                warn(f"{crash}. The run goes on from its last checkpoint.")
