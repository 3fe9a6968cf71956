"""Which jobs need a process of their own, and how this one watches over it."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orchestrator.engine.callbacks.pruning import Pruner, PruningReport
from orchestrator.errors import RunFailed, Stopped
from orchestrator.files import remove_tree, views_folder
from orchestrator.jobs.spec import JobOrigin, JobSpec
from orchestrator.runs.result import RunResult
from orchestrator.runtime.signals.stop import Stop
from orchestrator.runtime.subprocesses.process import (
    Attempts,
    Crashed,
    SubprocessOptions,
    current_parent,
    require_posix,
    run_in_subprocess,
)
from orchestrator.runtime.subprocesses.supervisor import needs_supervisor, supervised
from orchestrator.workloads.base import Workload
from orchestrator.workloads.features import Feature


@dataclass(frozen=True)
class Controls:
    """What its caller keeps in hand of a running job.

    Attributes:
        stop: Acts like a signal.
        time_up: Asks the run to score what it has, and finish.
        prune: Is told of each score, and may end the run.
        before_continuing: Is called before an unfinished run goes on in this process.
    """

    stop: threading.Event | None = None
    time_up: threading.Event | None = None
    prune: Pruner | None = None
    before_continuing: Callable[[], None] = lambda: None


def is_private(spec: JobSpec, workload: Workload) -> bool:
    """Return whether the job gets a new process, whose writes stay out of the working folder."""
    return workload.owns_process and (spec.parent is not None or spec.origin is JobOrigin.RERUN)


def must_supervise(spec: JobSpec, workload: Workload) -> bool:
    if spec.config.device.workers > 1:
        workload.support.require(Feature.WORKERS)
    return needs_supervisor(spec.config) or (is_private(spec, workload) and current_parent() is None)


def controls_of_parent(spec: JobSpec) -> Controls:
    """Return the controls of a job that `supervise` has handed to this process."""
    parent = current_parent()
    assert parent
    return Controls(time_up=parent.time_up, prune=parent.ask if spec.parent else None)


def supervise(
    job: Callable[[], RunResult], spec: JobSpec, workload: Workload, controls: Controls
) -> RunResult:
    """Call `job` in another process. With workers, that is a chief, which is started again if it is lost."""
    if not is_private(spec, workload):
        return supervised(job, controls.stop, answer=controls.prune, time_up=controls.time_up)
    require_posix(f"A rerun of {workload.support.subject}")
    from orchestrator.workloads.script.isolation import write_guard
    from orchestrator.workloads.script.private_view import remove_view

    def prune(report: PruningReport) -> bool:
        # A program has a score only where it reports one, so that is where its time ends.
        is_pruned = controls.prune and controls.prune(report)
        return bool(is_pruned or (controls.time_up and controls.time_up.is_set()))

    options: dict[str, Any] = {"answer": functools.partial(write_guard.answer, otherwise=prune)}
    if spec.parent:
        options |= {"variables": {"PYTHONHASHSEED": "0"}, "stands_alone": True}
    if needs_supervisor(spec.config):
        result = supervised(job, controls.stop, **options)
    else:
        result = _run_once(job, spec, controls, options)
    if spec.parent:
        remove_view(spec.parent, spec.number)
    else:
        remove_tree(views_folder() / result.id)
    return result


def _run_once(
    job: Callable[[], RunResult], spec: JobSpec, controls: Controls, options: dict[str, Any]
) -> RunResult:
    with Stop(controls.stop) as stop, stop.deferred():
        try:
            return run_in_subprocess(job, SubprocessOptions(lambda: stop.requested, **options), Attempts())
        except Stopped as saved:
            # The script's process got another signal than this one did.
            raise Stopped(saved.message, stop.signal_number or saved.exit_status - 128) from None
        except Crashed:
            stop.raise_if_requested()
            if spec.parent:
                raise Stopped from None  # its sweep starts it again, from its checkpoint
            raise RunFailed(
                "The script's process was killed.\nThe same command continues the rerun."
            ) from None
