"""Train a run by its schedule. Between two pieces it saves, is built anew, and goes on from there."""

import contextlib
import dataclasses
from collections.abc import Iterator

from orchestrator.config.history import earlier_values, with_values
from orchestrator.config.identity import differences, essential_values
from orchestrator.config.schema import Config
from orchestrator.engine.cadence import Paused, Segment
from orchestrator.engine.callbacks.pruning import Pruner
from orchestrator.errors import UserError
from orchestrator.jobs.spec import Schedule
from orchestrator.runs import legs
from orchestrator.runs.numerics import Numerics
from orchestrator.runs.open_run import WAITING, OpenRun
from orchestrator.runs.result import RunResult
from orchestrator.runtime.clock import TimeLedger
from orchestrator.store.checkpoints.folder import Checkpoints
from orchestrator.terminal import note, warn
from orchestrator.workloads.base import Workload


class Waiting(Exception):
    """The run has paused at the end of its schedule. Another job takes it further."""

    def __init__(self, run_id: str, step: int) -> None:
        super().__init__(run_id, step)
        self.run_id = run_id
        self.step = step


def train_in_pieces(workload: Workload, run: OpenRun, schedule: Schedule, prune: Pruner | None) -> RunResult:
    """Train the segments that are left, and store the model wherever one of them is an end of the run.

    Raises:
        Waiting: The last segment has ended in a pause.
    """
    *earlier, last = schedule
    for number in range(len(legs.earlier_segments(run.tags)), len(earlier)):
        with contextlib.suppress(Paused):
            _train_segment(workload, run, earlier[number], prune)
        run_tags = {**run.tags, **legs.legs_tag(earlier[: number + 1])}
        run = dataclasses.replace(_for_next_piece(run), tags=run_tags)
    try:
        result = _train_segment(workload, run, last, prune)
    except Paused as paused:
        if paused.step != last.until:
            raise UserError(
                f"{run.recorder.name} was trained past step {last.until} outside its sweep.\n"
                "Start the sweep anew with resume=never."
            ) from None
        run.recorder.status_on_error = WAITING
        raise Waiting(run.recorder.id, paused.step) from None
    unreached = [until for until, _ in earlier_values(run.config) if until >= result.steps]
    if unreached and not result.stopped_by:
        warn(f"the run has ended at step {result.steps}, and trainer.history reaches to step {unreached[0]}.")
    return result


def divide(segment: Segment, config: Config, step: int) -> Iterator[Segment]:
    """Yield the pieces of a segment that lie past `step`, each with its values from `trainer.history`."""
    for until, values in earlier_values(config):
        if until <= step:
            continue
        if segment.until and segment.until <= until:
            segment = dataclasses.replace(segment, values={**segment.values, **values})
            break
        yield Segment(until, {**segment.values, **values}, pauses=True)
    yield segment
    if segment.pauses and segment.stopped_by:
        yield segment  # the run pauses first, and ends as it is restored at that step


def _train_segment(workload: Workload, run: OpenRun, segment: Segment, prune: Pruner | None) -> RunResult:
    """Train to the run's end, or raise `Paused` at that of the segment."""
    *earlier, last = divide(segment, run.config, _saved_step(run))
    for piece, following in zip(earlier, [*earlier, last][1:], strict=True):
        with contextlib.suppress(Paused):
            return _train_piece(workload, run, piece, prune)
        run = _for_next_piece(run)
        if not run.is_trial:
            _note_changes(run.config, piece, following)
    return _train_piece(workload, run, last, prune)


def _train_piece(workload: Workload, run: OpenRun, piece: Segment, prune: Pruner | None) -> RunResult:
    if piece.stopped_by == "pruning" and not piece.pauses:
        prune = _pruner_at(piece.until or 0)
    ledger = run.cadence.ledger
    run = dataclasses.replace(
        run,
        config=with_values(run.config, piece.values),
        whole_config=run.config,
        cadence=run.cadence.for_segment(piece, ledger),
        recorded=Numerics.read(run.recorder.files) or run.recorded,
    )
    with ledger.phase("startup"):
        workload.train(run, prune)
        return workload.store_model()


def _pruner_at(step: int) -> Pruner:
    return lambda report: report.step >= step


def _for_next_piece(run: OpenRun) -> OpenRun:
    if run.team:
        run.team.forget()
    # The clock is new, since restoring adds the times that the checkpoint holds.
    cadence = run.cadence.for_segment(Segment(), TimeLedger())
    return dataclasses.replace(run, cadence=cadence, is_first_piece=False)


def _saved_step(run: OpenRun) -> int:
    """Return the last step that is done with. One that was stopped as it evaluated keeps its old values."""
    if not run.config.trainer.history:
        return 0  # nothing depends on it
    with contextlib.closing(Checkpoints(run.recorder.files, run.config.checkpoint.keep)) as checkpoints:
        newest = checkpoints.newest()
    if not newest:
        return 0
    if newest.progress["reviewed_step"] < newest.step:
        return newest.step - 1
    return newest.step


def _note_changes(config: Config, ended: Segment, following: Segment) -> None:
    before = essential_values(with_values(config, ended.values))
    after = essential_values(with_values(config, following.values))
    if listed := " ".join(f"{key}={new}" for key, (_, new) in differences(before, after).items()):
        note(f"From step {ended.until}: {listed}")
