"""Write an MLflow model: a run's own, which links to the run's files, or an export, which stands alone.

MLflow's `save_model` would load the model in a subprocess to infer its requirements, which takes seconds.
So only its `Model` class is used, which writes the `MLmodel` file.
"""

import contextlib
import dataclasses
import functools
import importlib.metadata
import platform
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import yaml

from orchestrator.checkpoints.file import link_checkpoint, write_checkpoint
from orchestrator.compat.mlflow import import_mlflow
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.errors import UserError, writing_to
from orchestrator.files import link_or_copy, whole_folder
from orchestrator.inference.graph import Graph, describe_predict
from orchestrator.inference.model_files import (
    DATA,
    GRAPH,
    PREPROCESSOR,
    WEIGHTS,
    ModelFiles,
    parts_in,
    write_parts,
)
from orchestrator.inference.outputs import EMBEDDING, holds_label_lists, in_user_terms, with_typed_labels

FOLDER = "model"
# Our dependencies but for those that only training uses. A checkout that is not installed has no metadata.
SERVING_LIBRARIES = (
    "chardet",
    "filelock",
    "h5py",
    "ijson",
    "keras",
    "mlflow",
    "numpy",
    "nvidia-ml-py",
    "pillow",
    "pooch",
    "psutil",
    "pyarrow",
    "python-calamine",
    "pyyaml",
    "requests",
    "rich",
    "scikit-learn",
    "sentencepiece",
    "tensorflow",
)
_COLUMN_TYPES = {"f": "float", "i": "long", "u": "long", "b": "boolean"}
_OPTION_TYPES = {bool: "boolean", int: "long", float: "double"}
_PACKAGE = Path(__file__).parents[1]
_README = """\
# {name}

The weights of step {step} of run {run_id}.

With raw input (`pip install -r requirements.txt` is all that the first two need):

    mlflow models serve --env-manager local -m FOLDER
    mlflow.pyfunc.load_model("FOLDER").predict(rows)
    orchestrator.load("FOLDER").predict(rows)

With TensorFlow alone, on arrays that are encoded as {data}/preprocessor describes:

    tf.saved_model.load("FOLDER").signatures["serving_default"](**arrays)

{arrays}
"""


def write_model(files: Path, best: Path, run_id: str) -> None:
    """A run that cannot predict, and has said so, gets no model."""
    if describe_predict(files / GRAPH):
        with whole_folder(files / FOLDER) as folder:
            write_parts(folder, parts_in(files), run_id, link_or_copy)
            link_checkpoint(best, folder / DATA / WEIGHTS)
            write_description(folder, run_id)


def write_description(folder: Path, run_id: str, **flavor: str) -> None:
    """`MLmodel` and the environment's files, for a folder whose parts are there."""
    python = platform.python_version()
    model = import_mlflow().models.Model(
        artifact_path=FOLDER, run_id=run_id, signature=_signature(folder / DATA)
    )
    model.add_flavor(
        "python_function",
        loader_module="orchestrator.inference.serving",
        data=DATA,
        python_version=python,
        env={"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
        **flavor,
    )
    model.save(folder / "MLmodel")
    # MLflow's writers of these two files are private.
    pip = ["-r requirements.txt"]
    conda = {
        "name": "mlflow-env",
        "channels": ["conda-forge"],
        "dependencies": [f"python={python}", "pip", {"pip": pip}],
    }
    virtualenv = {"python": python, "build_dependencies": ["pip"], "dependencies": pip}
    (folder / "conda.yaml").write_text(yaml.safe_dump(conda), "utf-8")
    (folder / "python_env.yaml").write_text(yaml.safe_dump(virtualenv), "utf-8")
    # This package is left out: an index may hold another of its name.
    pins = "".join(f"{name}=={version}\n" for name, version in _requirements().items())
    (folder / "requirements.txt").write_text(pins, "utf-8")


def _signature(data: Path) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
    from mlflow.types.schema import AnyType

    preprocessor = Preprocessor.load(data / PREPROCESSOR)
    zeros, options = describe_predict(data / GRAPH) or ({}, {})
    # MLflow's typed columns refuse what training reads: whole numbers among floats, "NA", 2007 as a category.
    inputs = [
        ColSpec("string" if kind == "text" else AnyType(), name, required=not preprocessor.transform)
        for name, kind in preprocessor.raw_kinds.items()
    ]
    columns = with_typed_labels(in_user_terms(zeros, preprocessor, embeddings=False), preprocessor)
    outputs = [ColSpec(_column_type(values), name) for name, values in columns.items()]
    defaults = options | ({"embeddings": False} if any(name.startswith(EMBEDDING) for name in zeros) else {})
    params = [ParamSpec(name, _OPTION_TYPES[type(value)], value) for name, value in defaults.items()]
    return ModelSignature(
        Schema(inputs) if inputs else None, Schema(outputs), ParamSchema(params) if params else None
    )


def _column_type(values: np.ndarray) -> Any:
    from mlflow.types.schema import Array

    if holds_label_lists(values):
        return Array("string")
    if values.ndim > 1:
        return Array(_column_type(values[:, 0]))
    return _COLUMN_TYPES.get(values.dtype.kind, "string")


@functools.cache
def _requirements() -> dict[str, str]:
    """At the versions that are installed."""
    versions = {}
    for name in SERVING_LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # as when it is tensorflow-rocm
            versions[name] = importlib.metadata.version(name)
    return versions


def write_export(files: ModelFiles, graph: Graph, folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir()) or folder.samefile(Path.cwd())):
        raise UserError(f"{folder} exists already.\nName a new folder, or remove that one.")
    module = tf.Module()
    module.stored = graph.predict
    specs = {
        name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in graph.predict.specs()[0].items()
    }
    module.serve = tf.function(
        lambda batch: graph.predict(batch, graph.options), input_signature=[specs], autograph=False
    )
    arrays = "\n".join(f"- `{name}`: {spec.dtype.name} {spec.shape}" for name, spec in specs.items())
    readme = _README.format(
        name=files.name, step=files.checkpoint.step, run_id=files.run_id, data=DATA, arrays=arrays
    )
    with writing_to(folder, "Name another folder."), whole_folder(folder.resolve()) as unfinished:
        tf.saved_model.save(module, str(unfinished), signatures=module.serve)
        write_parts(unfinished, files.parts, files.run_id, shutil.copyfile)
        write_checkpoint(unfinished / DATA / WEIGHTS, dataclasses.replace(files.checkpoint, progress={}))
        package_copy = unfinished / "code" / _PACKAGE.name
        shutil.copytree(_PACKAGE, package_copy, ignore=shutil.ignore_patterns("__pycache__"))
        write_description(unfinished, files.run_id, code="code")
        (unfinished / "README.md").write_text(readme, "utf-8")
