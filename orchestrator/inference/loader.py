"""Find a trained model, in a run or in a folder. TensorFlow is imported only once it is found."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.devices.quiet import import_tensorflow
from orchestrator.errors import UserError
from orchestrator.inference.exports.format import ExportFormat
from orchestrator.inference.exports.registry import DEFAULT_FORMAT, find_format
from orchestrator.inference.fold_runs import folds_of, has_folds
from orchestrator.inference.model_files import (
    DATA,
    PREPROCESSOR,
    ModelFiles,
    files_in_folder,
    files_of_run,
    is_model_folder,
    read_manifest,
    require_files,
)
from orchestrator.tracking.lookup import NoSuchRun, find_trained_run
from orchestrator.tracking.session import open_store
from orchestrator.tracking.store import RunInfo, Store

if TYPE_CHECKING:
    from orchestrator.inference.converted_model import ConvertedModel
    from orchestrator.inference.trained_model import TrainedModel


def load(
    run: str | os.PathLike[str],
    checkpoint: str | int = "best",
    tracking_uri: str | None = None,
    provider: str | None = None,
) -> "TrainedModel | ConvertedModel":
    """A run's model, ready for raw input. It needs neither the training data nor the model's source.

    `run` is a run's id or a prefix of it, its name, `last`, `best`, or a folder that `export` wrote.
    `checkpoint` is `best`, `last` or a step. A run with `data.folds` gives the average of its folds.
    `provider` is onnxruntime's execution provider for an ONNX export, and by default the CPU's.
    """
    folder = Path(os.path.expanduser(run))
    is_folder = is_model_folder(folder) and run not in ("last", "best")
    if provider is not None and not (is_folder and _format_of(folder).has_providers):
        raise UserError(
            f"A provider runs an ONNX export, and {run} is not one.\n"
            "Leave it out, or first: export RUN DIR --format onnx"
        )
    if is_folder:
        if checkpoint != "best":
            raise UserError(
                f"{run} holds one set of weights. To use another checkpoint, name the run itself."
            )
        return open_folder(folder, provider)
    store, found = _find(run, tracking_uri)
    if not has_folds(found):
        return open_model(files_of_run(store, found, str(checkpoint)))
    folds = [files_of_run(store, fold, str(checkpoint)) for fold in folds_of(store, found)]
    _start_tensorflow()
    from orchestrator.inference.ensemble import Ensemble

    return Ensemble(found.id, found.name, folds)


def open_folder(folder: Path, provider: str | None = None) -> "TrainedModel | ConvertedModel":
    """An export, or a run's MLflow model."""
    kind = _format_of(folder)
    if kind.open is None:
        return open_model(files_in_folder(folder))
    from orchestrator.inference.converted_model import ConvertedModel

    require_files(folder, kind.file, f"{DATA}/{PREPROCESSOR}")
    return ConvertedModel(folder, kind.open(folder / kind.file, provider))


def _format_of(folder: Path) -> ExportFormat:
    return find_format(read_manifest(folder).get("export", DEFAULT_FORMAT))


def open_model(files: ModelFiles) -> "TrainedModel":
    _start_tensorflow()
    from orchestrator.inference.trained_model import TrainedModel

    return TrainedModel(files)


def _start_tensorflow() -> None:
    # Left alone TensorFlow takes all of a card's memory, and the run may still be training there.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    import_tensorflow()


def _find(run: str | os.PathLike[str], tracking_uri: str | None) -> tuple[Store, RunInfo]:
    not_exported = UserError(f"{run} is not a folder that `export` wrote.\nName such a folder, or a run.")
    if isinstance(run, os.PathLike):
        raise not_exported
    store = open_store(tracking_uri, create=False)
    try:
        return store, find_trained_run(store, run)
    except NoSuchRun:
        if os.path.isdir(run) or run.startswith((".", "/", "~")):
            raise not_exported from None
        raise
