"""Find a trained model, in a run or in a folder. TensorFlow is imported only once it is found."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.errors import UserError
from orchestrator.inference.converted_model import ConvertedModel
from orchestrator.inference.exports.format import ExportFormat
from orchestrator.inference.exports.registry import DEFAULT_FORMAT, find_format
from orchestrator.inference.fold_runs import folds_of
from orchestrator.inference.model_files import (
    PREPROCESSOR,
    ModelFiles,
    files_in_folder,
    files_of_run,
    is_model_folder,
    member_folders,
    read_manifest,
)
from orchestrator.runtime.devices.quiet import import_tensorflow
from orchestrator.store.tracking import trust
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import NoSuchRun, find_trained_run
from orchestrator.store.tracking.store import RunInfo, Store

if TYPE_CHECKING:
    from orchestrator.inference.trained_model import TrainedModel


def load(
    run: str | os.PathLike[str],
    checkpoint: str | int = "best",
    tracking_uri: str | None = None,
    provider: str | None = None,
    trust_code: bool = False,
) -> "TrainedModel | ConvertedModel":
    """Load a run's model, ready for raw input. It needs neither the training data nor the model's source.

    Args:
        run: A run's id or a prefix of it, its name, `last`, `best`, or a folder that `export` wrote.
            A run with `data.folds` gives the average of its folds.
        checkpoint: `best`, `last` or a step.
        tracking_uri: The address of the MLflow store that has the run.
        provider: onnxruntime's execution provider for an ONNX export, and by default the CPU's.
        trust_code: Whether to run the code that a run on a shared server has stored, without asking.

    Raises:
        UserError: There is no such model, or it cannot be loaded.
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
    members = folds_of(store, found) if found.folds else [found]
    files = [files_of_run(store, member, str(checkpoint)) for member in members]

    def require_trust(what: str) -> None:
        for member, its_files in zip(members, files, strict=True):
            if not trust_code and trust.is_from_server(store, member, *its_files.parts.values()):
                trust.ask(store, found, what)

    if store.is_remote:
        for its_files in files:
            if transform := Preprocessor.load(its_files.parts[PREPROCESSOR]).transform:
                require_trust(transform.function)
    return _trained_model(found.id, found.name, files, require_trust)


def open_folder(folder: Path, provider: str | None = None) -> "TrainedModel | ConvertedModel":
    """Open an export, or a run's MLflow model."""
    kind = _format_of(folder)
    if kind.open:
        return ConvertedModel(folder, kind, provider)
    files = list(map(files_in_folder, member_folders(folder)))
    return _trained_model(read_manifest(folder)["run_id"], folder.resolve().name, files)


def _format_of(folder: Path) -> ExportFormat:
    return find_format(read_manifest(folder).get("export", DEFAULT_FORMAT))


def _trained_model(
    run_id: str, name: str, files: Sequence[ModelFiles], require_trust: Callable[[str], None] | None = None
) -> "TrainedModel":
    # Left alone TensorFlow takes all of a card's memory, and the run may still be training there.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    import_tensorflow()
    from orchestrator.inference.trained_model import TrainedModel

    return TrainedModel(run_id, name, files, require_trust)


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
