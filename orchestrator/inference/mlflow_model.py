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
from orchestrator.inference.ensemble import combined, raw_kinds
from orchestrator.inference.graph import describe_predict
from orchestrator.inference.model_files import (
    DATA,
    GRAPH,
    PREPROCESSOR,
    WEIGHTS,
    copy_parts,
    parts_in,
    write_manifest,
)
from orchestrator.inference.outputs import has_embeddings, holds_label_lists, with_typed_labels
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
    """Write the run's model among its `files`. A run that cannot predict, and has said so, gets none."""
    if describe_predict(files / GRAPH):
        parts = parts_in(files)
        with whole_folder(files / FOLDER) as folder:
            write_manifest(folder, run_id)
            copy_parts(parts, folder, link_or_copy)
            link_checkpoint(best, folder / DATA / WEIGHTS)
            write_description(folder, [parts], run_id)


def write_description(
    folder: Path,
    members: Sequence[Mapping[str, Path]],
    run_id: str,
    libraries: Sequence[str] = SERVING_LIBRARIES,
    **flavor: str,
) -> None:
    """Write `MLmodel` and the environment's files, for the model whose members have these parts.

    Raises:
        NotAveraged: The members are folds whose outputs have no average.
    """
    python = platform.python_version()
    preprocessors = [Preprocessor.load(parts[PREPROCESSOR]) for parts in members]
    if preprocessors[0].preset and preprocessors[0].tokenizer:
        libraries = [*libraries, "tokenizers"]
    mlflow = import_mlflow()
    signature = _signature(preprocessors, members[0][GRAPH])
    model = mlflow.models.Model(artifact_path=FOLDER, run_id=run_id, signature=signature)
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


def _signature(preprocessors: Sequence[Preprocessor], graph: Path) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
    from mlflow.types.schema import AnyType

    described = describe_predict(graph)
    if not described:
        return None
    zeros, options = described
    # MLflow's typed columns refuse what training reads: whole numbers among floats, "NA", 2007 as a category.
    types = {"text": "string"}
    inputs = [
        ColSpec(types.get(kind, AnyType()), name, required=not preprocessors[0].transform)
        for name, kind in raw_kinds(preprocessors).items()
    ]
    columns = combined([zeros] * len(preprocessors), preprocessors, embeddings=False)
    columns = with_typed_labels(columns, preprocessors[0])
    outputs = [ColSpec(_column_type(values), name) for name, values in columns.items()]
    if has_embeddings(zeros):
        options["embeddings"] = False
    params = [ParamSpec(name, _OPTION_TYPES[type(value)], value) for name, value in options.items()]
    # MLflow refuses an empty schema.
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
    """Return a library's line, at the installed version unless `name` has one already."""
    if "=" in name:
        return f"{name}\n"
    try:
        return f"{name}=={importlib.metadata.version(name)}\n"
    except importlib.metadata.PackageNotFoundError:  # as when it is tensorflow-rocm
        return ""
