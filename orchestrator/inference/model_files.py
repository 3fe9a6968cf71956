"""The files that make up a trained model, and a folder that holds them apart from the run."""

import contextlib
import functools
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from orchestrator.data.columns.preprocessor import SETTINGS_FILE
from orchestrator.errors import UserError
from orchestrator.files import read_versioned, write_versioned
from orchestrator.store import migrations
from orchestrator.store.checkpoints.file import Checkpoint, DamagedCheckpoint, read_checkpoint
from orchestrator.store.checkpoints.folder import load_choice
from orchestrator.store.tracking import artifacts, tags
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.store.tracking.store import RunInfo, Store

DATA = "data"  # within a model's folder, as MLflow lays it out
WEIGHTS = "weights.npz"
PARTS = ("graph", "preprocessor", "config.yaml", "code", "keras.json")
GRAPH, PREPROCESSOR, CONFIG, CODE, KERAS_CONFIG = PARTS
# A script's first batch. It lies beside the run's files, so that no rows are sent to a tracking server.
FIRST_BATCH = "first-batch.npz"
HARD_NEGATIVES = "hard-negatives.npy"  # among the run's files
_MANIFEST = "model.json"
_KINDS = ("model", "other")


@dataclass(frozen=True)
class ModelFiles:
    run_id: str
    name: str
    parts: dict[str, Path]  # `code` is absent from a run that has none, and only a script's has `keras.json`
    checkpoint: Checkpoint
    choice: str  # which checkpoint it is, in words
    data_fingerprint: str | None = None
    validation_fingerprint: str | None = None
    task_changes: dict[str, Any] = field(
        default_factory=dict
    )  # to the config's, to predict as the graph does
    first_batch: Path | None = None


def files_of_run(store: Store, run: RunInfo, choice: str) -> ModelFiles:
    fetch = functools.partial(artifacts.fetch, store, run)
    if run.script and not _has_graph(fetch):
        raise UserError(
            f"{run.name} has no model to load. A script's run stores one when it finishes, "
            "if its last model takes arrays of numbers.\nElse use the model that the script itself saves."
        )
    checkpoint = load_choice(fetch, choice, _KINDS)
    parts = {}
    for part in PARTS if run.script else (GRAPH, PREPROCESSOR, CONFIG, CODE):
        try:
            parts[part] = fetch(part)
        except FileNotFoundError:
            if part not in (CODE, KERAS_CONFIG):
                raise UserError(
                    f"Run {run.name} has lost its {part} artifact, and cannot be loaded."
                ) from None
    if choice == "best" and checkpoint.progress["best_step"] is None:
        choice = "last"  # the run has no validation score
    words = "the checkpoint" if choice.isdecimal() else f"the {choice} checkpoint"
    return ModelFiles(
        run_id=run.id,
        name=run.name,
        parts=parts,
        checkpoint=checkpoint,
        choice=words,
        data_fingerprint=run.tags.get(tags.DATA_FINGERPRINT),
        validation_fingerprint=run.tags.get(tags.VALIDATION_FINGERPRINT),
        task_changes=migrations.task_changes_of_run(yaml.safe_load(parts[CONFIG].read_bytes()), run.tags),
        first_batch=RunFolder(store, run.id).path / FIRST_BATCH,
    )


def _has_graph(fetch: Callable[[str], Path]) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return bool(fetch(GRAPH))
    return False


def is_model_folder(folder: Path) -> bool:
    return os.path.isfile(folder / DATA / _MANIFEST)


def read_manifest(folder: Path) -> dict[str, Any]:
    """What a model's folder says of itself. Only an export's names its kind and its step."""
    return read_versioned(folder / DATA / _MANIFEST, migrations.MODEL.version)


def require_files(folder: Path, *names: str) -> None:
    for name in names:
        if not (folder / name).exists():
            raise UserError(f"Cannot load {folder}: {name} is missing.\nCopy or export it again.")


def files_in_folder(folder: Path) -> ModelFiles:
    data = folder.resolve() / DATA
    require_files(folder, *(f"{DATA}/{part}" for part in (CONFIG, GRAPH, PREPROCESSOR)))
    manifest = _migrated_manifest(data)
    try:
        checkpoint = read_checkpoint(data / WEIGHTS, _KINDS)
    except DamagedCheckpoint as damage:
        raise UserError(f"Cannot load {folder}: {damage}.\nCopy or export it again.") from None
    return ModelFiles(
        run_id=manifest["run_id"],
        name=data.parent.name,
        parts=parts_in(data),
        checkpoint=checkpoint,
        choice="the weights",
        task_changes=manifest["task_changes"],
    )


def _migrated_manifest(data: Path) -> dict[str, Any]:
    stored = json.loads((data / _MANIFEST).read_bytes())
    stored["config"] = yaml.safe_load((data / CONFIG).read_bytes())
    stored["reading"] = json.loads((data / PREPROCESSOR / SETTINGS_FILE).read_bytes())["reading"]
    return migrations.MODEL.upgrade(stored, data / _MANIFEST)


def parts_in(folder: Path) -> dict[str, Path]:
    return {part: folder / part for part in PARTS if (folder / part).exists()}


def write_parts(
    folder: Path, parts: dict[str, Path], run_id: str, copy: Callable[[Path, Path], object], **facts: Any
) -> None:
    """All of a model's folder but its weights. `facts` go into its manifest."""
    data = folder / DATA
    manifest = {"run_id": run_id, "task_changes": {}, **facts}
    write_versioned(data / _MANIFEST, migrations.MODEL.version, manifest)
    for name, source in parts.items():
        for file in source.rglob("*") if source.is_dir() else [source]:
            if file.is_file() and "__pycache__" not in file.parts:
                target = data / name / file.relative_to(source)
                target.parent.mkdir(parents=True, exist_ok=True)
                copy(file, target)
