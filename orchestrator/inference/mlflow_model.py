"""Write a run's own MLflow model, which links to the run's files, and describe an export as one.

MLflow's `save_model` would load the model in a subprocess to infer its requirements, which takes seconds.
So only its `Model` class is used, which writes the `MLmodel` file.
"""

import functools
import importlib.metadata
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from orchestrator.compat.mlflow import import_mlflow
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.files import link_or_copy, whole_folder
from orchestrator.inference.graph import describe_predict
from orchestrator.inference.model_files import (
    DATA,
    GRAPH,
    PREPROCESSOR,
    WEIGHTS,
    parts_in,
    write_parts,
)
from orchestrator.inference.outputs import EMBEDDING, holds_label_lists, in_user_terms, with_typed_labels
from orchestrator.store.checkpoints.file import link_checkpoint
from orchestrator.store.tracking.logged_model import FOLDER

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


def write_model(files: Path, best: Path, run_id: str) -> None:
    """A run that cannot predict, and has said so, gets no model."""
    if describe_predict(files / GRAPH):
        with whole_folder(files / FOLDER) as folder:
            write_parts(folder, parts_in(files), run_id, link_or_copy)
            link_checkpoint(best, folder / DATA / WEIGHTS)
            write_description(folder, parts_in(files), run_id)


def write_description(
    folder: Path,
    parts: Mapping[str, Path],
    run_id: str,
    libraries: Sequence[str] = SERVING_LIBRARIES,
    **flavor: str,
) -> None:
    """`MLmodel` and the environment's files, for the model that has these parts."""
    python, preprocessor = platform.python_version(), Preprocessor.load(parts[PREPROCESSOR])
    if preprocessor.preset and preprocessor.tokenizer:
        libraries = [*libraries, "tokenizers"]
    model = import_mlflow().models.Model(
        artifact_path=FOLDER, run_id=run_id, signature=_signature(preprocessor, parts[GRAPH])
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
    pins = "".join(map(_requirement, libraries))
    (folder / "requirements.txt").write_text(pins, "utf-8")


def _signature(preprocessor: Preprocessor, graph: Path) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
    from mlflow.types.schema import AnyType

    zeros, options = describe_predict(graph) or ({}, {})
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
def _requirement(name: str) -> str:
    """Its line, at the version that is installed. One that has a version already is kept as it is."""
    if "=" in name:
        return f"{name}\n"
    try:
        return f"{name}=={importlib.metadata.version(name)}\n"
    except importlib.metadata.PackageNotFoundError:  # as when it is tensorflow-rocm
        return ""
