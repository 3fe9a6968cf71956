"""One post-mortem, within its time limit. Nothing that goes wrong in it is raised."""

import time
from pathlib import Path

from orchestrator.analysis.divergence import Divergence, write_divergence
from orchestrator.engine.postmortem.course import Advice, Course
from orchestrator.engine.postmortem.inquiry import Clues, Fault, Inquiry
from orchestrator.engine.postmortem.replay import Replay
from orchestrator.engine.postmortem.wording import finding_of
from orchestrator.runtime.signals.stop import Stop
from orchestrator.terminal import duration, note, warn

KEY = "trainer.postmortem_seconds"
_LEAST_NAMING_S = 10.0  # rows that were found just in time are still looked up


class _OutOfTime(Exception):
    pass


def examine(course: Course, fault: Fault, seconds: float, stop: Stop, folder: Path) -> Divergence:
    """Find the cause and store it in `folder`. The variables are left as the last experiment had them."""
    clues, deadline = Clues(fault), time.monotonic() + seconds

    def check() -> None:
        stop.raise_if_requested()
        if time.monotonic() > deadline:
            raise _OutOfTime

    try:
        note(f"Replaying to see why the {fault.what} stopped being finite, for up to {duration(seconds)}.")
        Inquiry(Replay(course, check), clues).run()
        if clues.culprits:
            step = clues.spike[0] if clues.spike else clues.step or 0
            end = max(deadline, time.monotonic() + _LEAST_NAMING_S)
            goes_on = lambda: time.monotonic() < end and not stop.requested  # noqa: E731
            clues.rows = course.name_rows(step - 1, clues.culprits, goes_on)
    except _OutOfTime:
        clues.obstacle = f"the time ran out. A higher {KEY} gives it longer"
    except KeyboardInterrupt:
        clues.cause, clues.obstacle = "unknown", "the search was interrupted"
    except (Exception, SystemExit) as error:  # the user's code runs in it too
        summary = [*str(error).strip().splitlines(), ""][0][:200]
        clues.cause, clues.obstacle = "unknown", f"the search failed ({type(error).__name__}: {summary})"
    return conclude(clues, course.advice, folder)


def conclude(clues: Clues, advice: Advice, folder: Path) -> Divergence:
    """The finding for these clues, which is stored in `folder` if that can be done."""
    finding = finding_of(Clues(clues.fault), advice)
    try:
        finding = finding_of(clues, advice)  # reads the user's source
        write_divergence(folder, finding)
    except Exception as error:
        warn(f"the finding could not be stored: {error}")
    return finding
