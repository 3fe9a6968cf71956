"""One post-mortem, within its time limit. Nothing that goes wrong in it is raised."""

import time
from pathlib import Path

from orchestrator.analysis.divergence import Divergence, write_divergence
from orchestrator.engine.postmortem.inquiry import Clues, Fault, Inquiry
from orchestrator.engine.postmortem.replay import Replay
from orchestrator.engine.postmortem.replay_source import Advice, ReplaySource
from orchestrator.engine.postmortem.wording import finding_of
from orchestrator.runtime.signals.stop import Stop
from orchestrator.terminal import duration, note, warn

_LEAST_NAMING_S = 10.0  # rows that were found just in time are still looked up


class _OutOfTime(Exception):
    pass


def examine(source: ReplaySource, fault: Fault, seconds: float, stop: Stop, folder: Path) -> Divergence:
    """Find the cause and store it in `folder`. The variables are left as the last experiment had them."""
    clues = Clues(fault)
    deadline = time.monotonic() + seconds

    def check() -> None:
        stop.raise_if_requested()
        if time.monotonic() > deadline:
            raise _OutOfTime

    try:
        note(f"Replaying to see why the {fault.what} stopped being finite, for up to {duration(seconds)}.")
        Inquiry(Replay(source, check), clues).run()
        if clues.culprits:
            end = max(deadline, time.monotonic() + _LEAST_NAMING_S)
            clues.rows = source.name_rows(
                clues.culprits_step, clues.culprits, lambda: time.monotonic() < end and not stop.requested
            )
    except _OutOfTime:
        clues.obstacle = "the time ran out. A higher trainer.postmortem_seconds gives it longer"
    except KeyboardInterrupt:
        clues.cause = "unknown"
        clues.obstacle = "the search was interrupted"
    except (Exception, SystemExit) as error:  # the user's code runs in it too
        first_line, *_ = str(error).strip().splitlines() or [""]
        clues.cause = "unknown"
        clues.obstacle = f"the search failed ({type(error).__name__}: {first_line[:200]})"
    return conclude(clues, source.advice, folder)


def conclude(clues: Clues, advice: Advice, folder: Path) -> Divergence:
    """Return the finding for these clues, and store it in `folder` if that can be done."""
    finding = finding_of(Clues(clues.fault), advice)
    try:
        finding = finding_of(clues, advice)  # reads the user's source
        write_divergence(folder, finding)
    except Exception as error:
        warn(f"the finding could not be stored: {error}")
    return finding
