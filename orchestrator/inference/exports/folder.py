"""Write an export: the model's file, checked against the run, and all that is needed to use it.

Each fold encodes rows in its own way, so a model with folds has a file for each, in a folder of its own.
"""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from orchestrator.data.fields import Batch
from orchestrator.destinations import new_folder
from orchestrator.errors import OrchestratorError, UserError
from orchestrator.inference.exports.format import MODEL_FOLDER, ExportFormat, NotConvertible
from orchestrator.inference.mlflow_model import SERVING_LIBRARIES, write_description
from orchestrator.inference.model_files import (
    DATA,
    GRAPH,
    KERAS_CONFIG,
    WEIGHTS,
    ModelFiles,
    copy_parts,
    fold_folders,
    write_manifest,
)
from orchestrator.inference.reference import Agreement, Mismatch, ReferenceModel
from orchestrator.inference.runtime import cause_of
from orchestrator.runtime.devices.loading import hidden_messages
from orchestrator.store.checkpoints.file import write_checkpoint
from orchestrator.terminal import count, note, warn

_PACKAGE = Path(__file__).parents[2]
# A converted model predicts without these.
_FOR_TENSORFLOW = ("h5py", "keras", "mlflow", "nvidia-ml-py", "scikit-learn", "tensorflow")
_README = """\
# {name}

{content}

With raw input, after `pip install -r FOLDER/requirements.txt`:

    python FOLDER/predict.py INPUT
    mlflow models serve --env-manager local -m FOLDER
    mlflow.pyfunc.load_model("FOLDER").predict(rows)

The last two need MLflow. Where orchestrator is installed, `orchestrator.load("FOLDER")` opens the folder.

{usage}"""
_FOLDS = """\
The {folds} folds of run {run_id}. They are averaged, and vote on each word's tag and each pixel's class.
Each encodes the rows in its own way. If you run their files yourself, combine their outputs in your code."""
_USAGE = """\
{call}

The inputs are encoded as {data}/preprocessor describes. {data}/model.json lists the classes in their order.

{arrays}
"""
_PREDICT = '''\
"""Predict with this folder's model: python predict.py INPUT [--output FILE]"""

import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(__file__).resolve().parent
    sys.path[0] = str(folder / "code")
    sys.argv[1:1] = ["predict", str(folder)]
    from orchestrator.cli.main import main

    main()
'''


@dataclasses.dataclass(frozen=True)
class _ExportedMember:
    name: str
    usage: str  # its part of the README
    classes: list[str]
    agreement: Agreement
    why_made_up: str | None


def write_export(
    run_id: str, name: str, members: Sequence[ModelFiles], kind: ExportFormat, folder: Path, check_on: Any
) -> None:
    """Write the folder, which appears only once it is whole and each member's file has agreed with the run.

    Raises:
        NotAveraged: The export could not predict, because the folds' outputs have no average.
        UserError: The folder is in use, the model has diverged or cannot be converted, or the export
            answers differently.
    """
    kind.require_converter()
    libraries = list(SERVING_LIBRARIES)
    device = contextlib.nullcontext()
    if kind.open:
        libraries = [*(each for each in libraries if each not in _FOR_TENSORFLOW), *kind.libraries]
        # A conversion is checked on the CPU, and a GPU's TensorFloat-32 alone would exceed the tolerance.
        device = tf.device("CPU:0")
    with new_folder(folder) as root, device:
        # This comes first, as it finds folds that cannot be averaged before any is converted.
        write_description(root, [files.parts for files in members], run_id, libraries, code="code")
        if len(members) == 1:
            exported = [_write_member(members[0], kind, root, root, check_on)]
            content = f"The weights of step {members[0].checkpoint.step} of run {run_id}."
            usage = exported[0].usage
        else:
            folds = zip(members, fold_folders(root, len(members)), strict=True)
            exported = [_write_member(files, kind, root, own, check_on) for files, own in folds]
            write_manifest(root, run_id, folds=len(members), export=kind.name, classes=exported[0].classes)
            content = _FOLDS.format(folds=len(members), run_id=run_id)
            usage = "\n".join(f"## {fold.name}\n\n{fold.usage}" for fold in exported)
        shutil.copytree(_PACKAGE, root / "code" / _PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
        (root / "README.md").write_text(_README.format(name=name, content=content, usage=usage), "utf-8")
        (root / "predict.py").write_text(_PREDICT, "utf-8")
    for member in exported:
        _report(member, member.name if len(members) > 1 else "the run")


def _write_member(
    files: ModelFiles, kind: ExportFormat, root: Path, folder: Path, check_on: Any
) -> _ExportedMember:
    """Write one member's file and its `data/` to `folder`, which is `root` or lies in it."""
    reference = ReferenceModel(files)
    reference.graph.require_finite()
    folder.mkdir(exist_ok=True)
    with reference.own_code():
        if check_on is None:
            why_made_up = reference.data.why_made_up
            batches = reference.sample()
        else:
            why_made_up = None
            batches = reference.batches(reference.encode(check_on))
        call, agreement = _write_checked(reference, kind, folder / kind.file, batches)
    classes = reference.preprocessor.classes
    write_manifest(
        folder,
        files.run_id,
        export=kind.name,
        step=reference.step,
        task_changes=files.task_changes,
        batch_size=reference.batch_size,
        classes=classes,
        check={**dataclasses.asdict(agreement), "rows_are_real": not why_made_up},
    )
    parts = files.parts
    if kind.open:
        parts = {name: path for name, path in parts.items() if name not in (GRAPH, KERAS_CONFIG)}
    else:
        write_checkpoint(folder / DATA / WEIGHTS, dataclasses.replace(files.checkpoint, progress={}))
    copy_parts(parts, folder, shutil.copyfile)
    place = folder.relative_to(root)
    usage = _USAGE.format(
        call=call.replace(MODEL_FOLDER, ("FOLDER" / place).as_posix()),
        data=(place / DATA).as_posix(),
        arrays="\n".join(_array_lines(reference)),
    )
    return _ExportedMember(files.name, usage, classes, agreement, why_made_up)


def _write_checked(
    reference: ReferenceModel, kind: ExportFormat, path: Path, batches: Iterable[Batch]
) -> tuple[str, Agreement]:
    """Write the model's file and read it back. Return how to call it, and how well it agrees."""

    def run(batch: Batch) -> Batch:
        with _library_errors("its file fails on rows that the run answers: "):
            return written.run(batch)

    try:
        with _library_errors(""):
            written = kind.write(reference, path)
        agreement = reference.compare(run, batches)
        if kind.open and agreement.random_outputs:
            raise Mismatch(
                f"the run gives another {agreement.random_outputs[0]} each time, so no check can hold"
            )
    except (NotConvertible, Mismatch) as error:
        precision = reference.files.config["trainer"]["precision"]
        fix = "Choose another --format."
        if kind.open and precision != "float32":
            fix = f"The run computes in {precision}. Train with trainer.precision=float32."
        raise UserError(
            f"Cannot export {reference.files.name} as {kind.name}: {error}.\nNothing was written. {fix}"
        ) from None
    return written.usage, agreement


@contextlib.contextmanager
def _library_errors(lead: str) -> Iterator[None]:
    """Turn a converter's error into one line. They are of every class, and whole graphs are printed."""
    failure = None
    with hidden_messages():
        try:
            yield
        except Exception as error:
            failure = error
    if isinstance(failure, OrchestratorError | NotConvertible | OSError | MemoryError):
        raise failure
    if failure:
        raise NotConvertible(lead + cause_of(failure)) from failure


def _array_lines(reference: ReferenceModel) -> Iterator[str]:
    graph = reference.graph
    roles = {"input": graph.input_specs, "output": graph.predict.function.structured_outputs}
    for role, specs in roles.items():
        for name, spec in specs.items():
            yield f"- {role} `{name}`: {spec.dtype.name} {spec.shape}"


def _report(member: _ExportedMember, subject: str) -> None:
    agreement = member.agreement
    if member.why_made_up:
        warn(
            f"the export was checked on made-up rows, as {subject}'s own cannot be read: "
            f"{member.why_made_up}.\nTo check it on real ones, pass --check-on FILE."
        )
    if names := ", ".join(agreement.random_outputs):
        warn(f"{subject} gives another {names} each time, so those values were not checked.")
    note(
        f"The export agrees with {subject} on {count(agreement.rows, 'row')}: "
        f"the largest difference is {agreement.largest_difference:.2g}."
    )
