"""Write an export: the model's file, checked against the run, and all that is needed to use it."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import tensorflow as tf
import yaml

from orchestrator.data.fields import Batch, Rows
from orchestrator.destinations import new_folder
from orchestrator.errors import OrchestratorError, UserError
from orchestrator.inference.exports.format import ExportFormat, NotConvertible, Written
from orchestrator.inference.mlflow_model import SERVING_LIBRARIES, write_description
from orchestrator.inference.model_files import CONFIG, DATA, GRAPH, KERAS_CONFIG, WEIGHTS, write_parts
from orchestrator.inference.original import Agreement, Mismatch, Original
from orchestrator.inference.runtime import cause_of
from orchestrator.runtime.devices.quiet import hidden_messages
from orchestrator.store.checkpoints.file import write_checkpoint
from orchestrator.terminal import count, note, warn

_PACKAGE = Path(__file__).parents[2]
# A converted model predicts without these.
_FOR_TENSORFLOW = ("h5py", "keras", "mlflow", "nvidia-ml-py", "scikit-learn", "tensorflow")
_README = """\
# {name}

The weights of step {step} of run {run_id}.

With raw input, after `pip install -r FOLDER/requirements.txt`:

    python FOLDER/predict.py INPUT
    mlflow models serve --env-manager local -m FOLDER
    mlflow.pyfunc.load_model("FOLDER").predict(rows)

The last two need MLflow. Where orchestrator is installed, `orchestrator.load("FOLDER")` opens the folder.

{usage}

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


def write_export(
    original: Original, kind: ExportFormat, folder: Path, check_on: Iterable[Rows] | None
) -> None:
    """The folder appears only once it is whole and its model has agreed with the run.

    Raises:
        UserError: The folder is in use, the model has diverged or cannot be converted, or the export
            answers differently.
    """
    kind.require_converter()
    original.graph.require_finite()
    # A conversion is checked on the CPU, and a GPU's TensorFloat-32 alone would exceed the tolerance.
    device = tf.device("CPU:0") if kind.open else contextlib.nullcontext()
    with new_folder(folder) as unfinished, device:
        why_made_up = original.data.why_made_up if check_on is None else None
        batches = original.sample() if check_on is None else original.batches(check_on)
        written, agreement = _write_checked(original, kind, unfinished / kind.file, batches)
        check = {**dataclasses.asdict(agreement), "rows_are_real": not why_made_up}
        _write_the_rest(original, kind, unfinished, written, check)
    if why_made_up:
        warn(
            f"the export was checked on made-up rows, as the run's own cannot be read: {why_made_up}.\n"
            "To check it on real ones, pass --check-on FILE."
        )
    if names := ", ".join(agreement.random_outputs):
        warn(f"the run gives another {names} each time, so those values were not checked.")
    note(
        f"The export agrees with the run on {count(agreement.rows, 'row')}: "
        f"the largest difference is {agreement.largest_difference:.2g}."
    )


def _write_checked(
    original: Original, kind: ExportFormat, path: Path, batches: Iterable[Batch]
) -> tuple[Written, Agreement]:
    def run(batch: Batch) -> Batch:
        with _library_errors("its file fails on rows that the run answers: "):
            return written.run(batch)

    try:
        with _library_errors(""):
            written = kind.write(original, path)
        agreement = original.compare(run, batches)
        if kind.open and agreement.random_outputs:
            raise Mismatch(
                f"the run gives another {agreement.random_outputs[0]} each time, so no check can hold"
            )
    except (NotConvertible, Mismatch) as error:
        precision = yaml.safe_load(original.files.parts[CONFIG].read_bytes())["trainer"]["precision"]
        fix = "Choose another --format."
        if kind.open and precision != "float32":
            fix = f"The run computes in {precision}. Train with trainer.precision=float32."
        raise UserError(
            f"Cannot export {original.files.name} as {kind.name}: {error}.\nNothing was written. {fix}"
        ) from None
    return written, agreement


@contextlib.contextmanager
def _library_errors(lead: str) -> Iterator[None]:
    """Converters raise errors of every class, and print whole graphs when they do."""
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


def _write_the_rest(
    original: Original, kind: ExportFormat, folder: Path, written: Written, check: dict
) -> None:
    files, graph = original.files, original.graph
    parts, libraries = files.parts, list(SERVING_LIBRARIES)
    if kind.open:
        parts = {name: path for name, path in parts.items() if name not in (GRAPH, KERAS_CONFIG)}
        libraries = [*(name for name in libraries if name not in _FOR_TENSORFLOW), *kind.libraries]
    facts = {
        "export": kind.name,
        "step": files.checkpoint.step,
        "task_changes": files.task_changes,
        "batch_size": original.settings.batch_size,
        "classes": original.preprocessor.classes,
        "check": check,
    }
    write_parts(folder, parts, files.run_id, shutil.copyfile, **facts)
    if not kind.open:
        write_checkpoint(folder / DATA / WEIGHTS, dataclasses.replace(files.checkpoint, progress={}))
    shutil.copytree(_PACKAGE, folder / "code" / _PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    write_description(folder, files.parts, files.run_id, libraries, code="code")
    outputs = graph.predict.function.structured_outputs
    arrays = [
        f"- {role} `{name}`: {spec.dtype.name} {spec.shape}"
        for role, specs in (("input", graph.input_specs), ("output", outputs))
        for name, spec in specs.items()
    ]
    readme = _README.format(
        name=files.name,
        step=files.checkpoint.step,
        run_id=files.run_id,
        usage=written.usage,
        data=DATA,
        arrays="\n".join(arrays),
    )
    (folder / "README.md").write_text(readme, "utf-8")
    (folder / "predict.py").write_text(_PREDICT, "utf-8")
