"""The files that make up a trained model, and a folder that holds them apart from the run."""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from orchestrator.checkpoints.file import Checkpoint, DamagedCheckpoint, read_checkpoint
from orchestrator.checkpoints.folder import load_choice
from orchestrator.errors import UserError
from orchestrator.files import read_versioned, write_versioned
from orchestrator.tracking import artifacts, tags
from orchestrator.tracking.store import RunInfo, Store

FORMAT = 1
DATA = "data"  # within a model's folder, as MLflow lays it out
WEIGHTS = "weights.npz"
GRAPH, PREPROCESSOR, CONFIG, CODE = PARTS = ("graph", "preprocessor", "config.yaml", "code")
_MANIFEST = "model.json"
_KINDS = ("model", "other")


@dataclass(frozen=True)
class ModelFiles:
    run_id: str
    name: str
    parts: dict[str, Path]  # `code` is absent from a run that has none
    checkpoint: Checkpoint
    choice: str  # which checkpoint it is, in words
    data_fingerprint: str | None = None


def files_of_run(store: Store, run: RunInfo, choice: str) -> ModelFiles:
    fetch = functools.partial(artifacts.fetch, store, run)
    if run.script and not _has_graph(fetch):
        raise UserError(
            f"{run.name} has no model to load. A script's run stores one when it finishes, "
            "if its last model takes arrays of numbers.\nElse use the model that the script itself saves."
        )
    checkpoint = load_choice(fetch, choice, _KINDS)
    parts = {}
    for part in PARTS:
        try:
            parts[part] = fetch(part)
        except FileNotFoundError:
            if part != CODE:
                raise UserError(
                    f"Run {run.name} has lost its {part} artifact, and cannot be loaded."
                ) from None
    if choice == "best" and checkpoint.progress["best_step"] is None:
        choice = "last"  # the run has no validation score
    words = "the checkpoint" if choice.isdecimal() else f"the {choice} checkpoint"
    return ModelFiles(run.id, run.name, parts, checkpoint, words, run.tags.get(tags.DATA_FINGERPRINT))


def _has_graph(fetch: Callable[[str], Path]) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return bool(fetch(GRAPH))
    return False


def is_model_folder(folder: Path) -> bool:
    return os.path.isfile(folder / DATA / _MANIFEST)


def files_in_folder(folder: Path) -> ModelFiles:
    data = folder.resolve() / DATA
    manifest = read_versioned(data / _MANIFEST, FORMAT)
    parts = parts_in(data)
    if missing := set(PARTS) - {CODE, *parts}:
        raise UserError(f"Cannot load {folder}: {DATA}/{min(missing)} is missing.\nCopy or export it again.")
    try:
        checkpoint = read_checkpoint(data / WEIGHTS, _KINDS)
    except DamagedCheckpoint as damage:
        raise UserError(f"Cannot load {folder}: {damage}.\nCopy or export it again.") from None
    return ModelFiles(manifest["run_id"], data.parent.name, parts, checkpoint, "the weights")


def parts_in(folder: Path) -> dict[str, Path]:
    return {part: folder / part for part in PARTS if (folder / part).exists()}


def write_parts(
    folder: Path, parts: dict[str, Path], run_id: str, copy: Callable[[Path, Path], object]
) -> None:
    """All of a model's folder but its weights."""
    data = folder / DATA
    write_versioned(data / _MANIFEST, FORMAT, {"run_id": run_id})
    for name, source in parts.items():
        for file in source.rglob("*") if source.is_dir() else [source]:
            if file.is_file() and "__pycache__" not in file.parts:
                target = data / name / file.relative_to(source)
                target.parent.mkdir(parents=True, exist_ok=True)
                copy(file, target)
