"""What a rerun takes over from its original, and a population's new member from a better one."""

import contextlib
from pathlib import Path

from orchestrator.files import link_or_copy, whole_folder
from orchestrator.inference.model_files import HARD_NEGATIVES
from orchestrator.jobs.spec import JobOrigin, JobSpec
from orchestrator.runs import numerics
from orchestrator.runs.open_run import OpenRun
from orchestrator.store.checkpoints import folder as checkpoints
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import stamps
from orchestrator.store.tracking.store import RunInfo
from orchestrator.terminal import note

_INHERITED = (numerics.FILE, f"{checkpoints.FOLDER}/", HARD_NEGATIVES)  # all that a resume reads


def take_over(run: OpenRun, spec: JobSpec, source: RunInfo | None) -> None:
    if source and spec.origin is JobOrigin.RERUN:
        with contextlib.suppress(FileNotFoundError):
            run.inherit(source, numerics.FILE)
        if not run.earlier:
            note(f"Rerunning {source.name} as {run.recorder.name}.")
    elif source and spec.source_folder:
        _inherit(run, source, spec.source_step, spec.source_folder)


def copy_state(files: Path, folder: Path) -> None:
    """Keep a paused run's state in `folder`, as hard links where the disk allows."""
    with whole_folder(folder) as unfinished:
        for name in stamps(files):
            if name.startswith(_INHERITED):
                link_or_copy(files / name, unfinished / name)


def _inherit(run: OpenRun, ancestor: RunInfo, since: int, folder: Path) -> None:
    """Give a new run its ancestor's curves and checkpoints. Its own config would lead to the same ones."""
    recorder = run.recorder
    recorder.set_tags({tags.DESCENDS_FROM: ancestor.id, tags.DESCENDS_AT: since})
    if (recorder.files / checkpoints.INDEX).exists():
        return
    by_step: dict[int, dict[str, float]] = {}
    for name in ancestor.metrics:
        for point in run.store.curves([ancestor], name).get(ancestor.id, []):
            by_step.setdefault(point.step, {})[name] = point.value
    if since not in by_step or not (folder / checkpoints.INDEX).exists():
        note(f"The checkpoint or the curves of step {since} are missing, so it starts from step 0.")
        return
    for step in sorted(step for step in by_step if step <= since):
        recorder.log_metrics(step, by_step[step])
    recorder.sync()
    for file in filter(Path.is_file, folder.iterdir()):
        link_or_copy(file, recorder.files / file.name)
    # Last, and all at once: a run that has checkpoints has inherited everything.
    with whole_folder(recorder.files / checkpoints.FOLDER) as unfinished:
        for file in (folder / checkpoints.FOLDER).iterdir():
            link_or_copy(file, unfinished / file.name)
