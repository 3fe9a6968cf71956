"""The files that make up a trained model, and a folder that holds them apart from the run.

The folder of a model with folds has only a manifest of its own, and a model's folder for each fold.
"""

import contextlib
import functools
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from orchestrator.data.columns.preprocessor import SETTINGS_FILE
from orchestrator.errors import UserError
from orchestrator.files import write_versioned
from orchestrator.store import migrations
from orchestrator.store.checkpoints.file import Checkpoint, DamagedCheckpoint, read_checkpoint
from orchestrator.store.checkpoints.folder import load_choice
from orchestrator.store.tracking import artifacts, tags
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.store.tracking.store import RunInfo, Store

DATA = "data"  # within a model's folder, as MLflow lays it out
WEIGHTS = "weights.npz"
GRAPH = "graph"
PREPROCESSOR = "preprocessor"
CONFIG = "config.yaml"
CODE = "code"  # absent from a run that has none
KERAS_CONFIG = "keras.json"  # only a script's run has one
# A script's first batch. It lies beside the run's files, so that no rows are sent to a tracking server.
FIRST_BATCH = "first-batch.npz"
HARD_NEGATIVES = "hard-negatives.npy"  # among the run's files
_MANIFEST = f"{DATA}/model.json"
_REQUIRED_PARTS = (GRAPH, PREPROCESSOR, CONFIG)
_KINDS = ("model", "other")


@dataclass(frozen=True)
class ModelFiles:
    run_id: str
    name: str
    address: str  # how a user names it
    parts: dict[str, Path]
    config: dict[str, Any]
    checkpoint: Checkpoint
    choice: str  # which checkpoint it is, in words
    task_changes: dict[str, Any]  # what the config's task needs to predict as the graph does
    data_fingerprint: str | None = None
    validation_fingerprint: str | None = None
    first_batch: Path | None = None


def files_of_run(store: Store, run: RunInfo, choice: str) -> ModelFiles:
    fetch = functools.partial(artifacts.fetch, store, run)
    wanted = [*_REQUIRED_PARTS, CODE]
    if run.script:
        wanted.append(KERAS_CONFIG)
    parts = {}
    for part in wanted:
        with contextlib.suppress(FileNotFoundError):
            parts[part] = fetch(part)
    if run.script and GRAPH not in parts:
        raise UserError(
            f"{run.name} has no model to load. A script's run stores one when it finishes, "
            "if its last model takes arrays of numbers.\nElse use the model that the script itself saves."
        )
    checkpoint = load_choice(fetch, choice)
    for part in _REQUIRED_PARTS:
        if part not in parts:
            raise UserError(f"Run {run.name} has lost its {part} artifact, and cannot be loaded.")
    if choice == "best" and checkpoint.progress["best_step"] is None:
        choice = "last"  # the run has no validation score
    config = yaml.safe_load(parts[CONFIG].read_bytes())
    return ModelFiles(
        run_id=run.id,
        name=run.name,
        address=f"{run.id[:12]} ({run.name})",
        parts=parts,
        config=config,
        checkpoint=checkpoint,
        choice="the checkpoint" if choice.isdecimal() else f"the {choice} checkpoint",
        task_changes=migrations.task_changes_of_run(config, run.tags),
        data_fingerprint=run.tags.get(tags.DATA_FINGERPRINT),
        validation_fingerprint=run.tags.get(tags.VALIDATION_FINGERPRINT),
        first_batch=RunFolder(store, run.id).path / FIRST_BATCH,
    )


def files_in_folder(folder: Path) -> ModelFiles:
    require_files(folder, *(f"{DATA}/{part}" for part in _REQUIRED_PARTS))
    manifest = read_manifest(folder)
    data = folder.resolve() / DATA
    try:
        checkpoint = read_checkpoint(data / WEIGHTS, _KINDS)
    except DamagedCheckpoint as damage:
        raise UserError(f"Cannot load {folder}: {damage}.\nCopy or export it again.") from None
    return ModelFiles(
        run_id=manifest["run_id"],
        name=data.parent.name,
        address=str(folder),
        parts=parts_in(data),
        config=yaml.safe_load((data / CONFIG).read_bytes()),
        checkpoint=checkpoint,
        choice="the weights",
        task_changes=manifest["task_changes"],
    )


def is_model_folder(folder: Path) -> bool:
    return os.path.isfile(folder / _MANIFEST)


def member_folders(folder: Path) -> list[Path]:
    """Return the folder of each of a model's folds, or else its own."""
    return fold_folders(folder, read_manifest(folder)["folds"]) or [folder]


def fold_folders(folder: Path, folds: int) -> list[Path]:
    return [folder / f"fold-{number}" for number in range(folds)]


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return what a model's folder says of itself. Only an export's names its format and its step."""
    require_files(folder, _MANIFEST)
    stored = json.loads((folder / _MANIFEST).read_bytes())
    if stored["format"] < 3:  # the step to version 3 looks at these too
        settings = f"{DATA}/{PREPROCESSOR}/{SETTINGS_FILE}"
        require_files(folder, f"{DATA}/{CONFIG}", settings)
        stored["config"] = yaml.safe_load((folder / DATA / CONFIG).read_bytes())
        stored["reading"] = json.loads((folder / settings).read_bytes())["reading"]
    return migrations.MODEL.upgrade(stored, folder / _MANIFEST)


def write_manifest(folder: Path, run_id: str, **facts: Any) -> None:
    manifest = {"run_id": run_id, "task_changes": {}, "folds": 0, **facts}
    write_versioned(folder / _MANIFEST, migrations.MODEL.version, manifest)


def require_files(folder: Path, *names: str) -> None:
    for name in names:
        if not (folder / name).exists():
            raise UserError(f"Cannot load {folder}: {name} is missing.\nCopy or export it again.")


def parts_in(folder: Path) -> dict[str, Path]:
    names = (*_REQUIRED_PARTS, CODE, KERAS_CONFIG)
    return {name: folder / name for name in names if (folder / name).exists()}


def copy_parts(parts: dict[str, Path], folder: Path, copy: Callable[[Path, Path], object]) -> None:
    """Put the parts into a model's folder."""
    for name, source in parts.items():
        for file in (source, *source.rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts:
                target = folder / DATA / name / file.relative_to(source)
                target.parent.mkdir(parents=True, exist_ok=True)
                copy(file, target)
