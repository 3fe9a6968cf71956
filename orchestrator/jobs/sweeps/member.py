"""One round of a population's member, as a worker runs it, and what a new member inherits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.config.schema import Config
from orchestrator.engine.cadence import Halt, Paused
from orchestrator.engine.callbacks.pruning import Pruner
from orchestrator.errors import UserError
from orchestrator.files import link_or_copy, whole_folder
from orchestrator.inference.model_files import HARD_NEGATIVES
from orchestrator.jobs.history import WAITING
from orchestrator.jobs.train import Trial, ended_trial, open_trial, train_open_run
from orchestrator.runs import numerics
from orchestrator.runs.open_run import OpenRun, started_command
from orchestrator.runs.result import RunResult
from orchestrator.store.checkpoints import folder as checkpoints
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import stamps
from orchestrator.store.tracking.session import open_store
from orchestrator.terminal import note
from orchestrator.workloads.configured.data import prepare_for

_INHERITED = (numerics.FILE, f"{checkpoints.FOLDER}/", HARD_NEGATIVES)  # all that a resume reads


@dataclass(frozen=True)
class Inheritance:
    run_id: str
    step: int
    folder: Path  # a copy of that run's state, which its own checkpoints will have replaced by now


@dataclass(frozen=True)
class MemberRound:
    halt: Halt
    inheritance: Inheritance | None


class Waiting(Exception):
    """The member has paused at the end of its round."""

    def __init__(self, run_id: str, step: int) -> None:
        super().__init__(run_id, step)
        self.run_id, self.step = run_id, step


def train_member(
    config: Config, overrides: Sequence[str], trial: Trial, report: Pruner, member_round: MemberRound
) -> RunResult | Waiting:
    with started_command(trial.stop) as command:
        store = open_store(config.tracking.uri)
        if result := ended_trial(store, trial):
            return result
        dataset = prepare_for(config, store, describe=False, continued=[store.get_run(trial.parent)])
        try:
            with open_trial(command, store, config, overrides, trial, dataset.fingerprint) as run:
                if member_round.inheritance:
                    _inherit(run, member_round.inheritance)
                try:
                    return train_open_run(run, dataset, report, member_round.halt)
                except Paused as paused:
                    if paused.step > member_round.halt.step:
                        raise UserError(
                            f"{run.recorder.name} was trained past step {member_round.halt.step} "
                            "outside its sweep.\nStart the sweep anew with resume=never."
                        ) from None
                    run.recorder.status_on_error = WAITING
                    raise Waiting(run.recorder.id, paused.step) from None
        except Waiting as waiting:
            return waiting.with_traceback(None)


def copy_state(files: Path, folder: Path) -> None:
    """Keep a paused run's state in `folder`, as hard links where the disk allows."""
    with whole_folder(folder) as unfinished:
        for name in stamps(files):
            if name.startswith(_INHERITED):
                link_or_copy(files / name, unfinished / name)


def _inherit(run: OpenRun, source: Inheritance) -> None:
    """Give a new run its ancestor's curves and checkpoints. Its own config would lead to the same ones."""
    recorder, store = run.recorder, run.store
    recorder.set_tags({tags.DESCENDS_FROM: source.run_id, tags.DESCENDS_AT: source.step})
    if (recorder.files / checkpoints.INDEX).exists():
        return
    ancestor = store.get_run(source.run_id)
    by_step: dict[int, dict[str, float]] = {}
    for name in ancestor.metrics:
        for point in store.curves([ancestor], name).get(ancestor.id, []):
            by_step.setdefault(point.step, {})[name] = point.value
    if source.step not in by_step or not (source.folder / checkpoints.INDEX).exists():
        note(f"The checkpoint or the curves of step {source.step} are missing, so it starts from step 0.")
        return
    for step in sorted(step for step in by_step if step <= source.step):
        recorder.log_metrics(step, by_step[step])
    recorder.sync()
    for file in filter(Path.is_file, source.folder.iterdir()):
        link_or_copy(file, recorder.files / file.name)
    # Last, and all at once: a run that has checkpoints has inherited everything.
    with whole_folder(recorder.files / checkpoints.FOLDER) as unfinished:
        for file in (source.folder / checkpoints.FOLDER).iterdir():
            link_or_copy(file, unfinished / file.name)
