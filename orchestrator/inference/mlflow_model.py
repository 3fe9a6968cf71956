"""Write an MLflow model. It is a few small files beside links to what the run already holds.

MLflow's `save_model` would load the model in a subprocess to infer its requirements, which takes seconds.
So only its `Model` class is used, which writes the `MLmodel` file.
"""

import contextlib
import functools
import importlib.metadata
import platform
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from orchestrator.compat.mlflow import import_mlflow
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.files import link_or_copy, whole_folder
from orchestrator.inference.graph import describe_predict
from orchestrator.inference.model_files import DATA, GRAPH, PREPROCESSOR, WEIGHTS, parts_in, write_parts
from orchestrator.inference.outputs import EMBEDDING, in_user_terms, with_typed_labels

FOLDER = "model"
# Our dependencies but for those that only training uses. A checkout that is not installed has no metadata.
SERVING_LIBRARIES = (
    "charset-normalizer",
    "filelock",
    "h5py",
    "keras",
    "mlflow",
    "numpy",
    "nvidia-ml-py",
    "pillow",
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
            link_or_copy(best, folder / DATA / WEIGHTS)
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
