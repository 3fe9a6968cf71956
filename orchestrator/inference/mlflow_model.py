"""Write an MLflow model. It is a few small files beside links to what the run already holds.

MLflow's own `save_model` would load the model in a subprocess to infer its requirements, which takes seconds.
"""

import contextlib
import datetime
import functools
import importlib.metadata
import json
import platform
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import yaml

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
    environments = {"conda": "conda.yaml", "virtualenv": "python_env.yaml"}
    flavor = {
        "loader_module": "orchestrator.inference.serving",
        "data": DATA,
        "python_version": python,
        **flavor,
    }
    documents = {
        "MLmodel": {
            "artifact_path": FOLDER,
            "flavors": {"python_function": {**flavor, "env": environments}},
            "mlflow_version": _requirements()["mlflow"],
            "model_uuid": uuid.uuid4().hex,
            "run_id": run_id,
            "signature": _signature(folder / DATA),
            "utc_time_created": datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M:%S.%f"),
        },
        "conda.yaml": {
            "name": "mlflow-env",
            "channels": ["conda-forge"],
            "dependencies": [f"python={python}", "pip", {"pip": ["-r requirements.txt"]}],
        },
        "python_env.yaml": {
            "python": python,
            "build_dependencies": ["pip"],
            "dependencies": ["-r requirements.txt"],
        },
    }
    for name, document in documents.items():
        (folder / name).write_text(yaml.safe_dump(document), "utf-8")
    # This package is left out: an index may hold another of its name.
    pins = "".join(f"{name}=={version}\n" for name, version in _requirements().items())
    (folder / "requirements.txt").write_text(pins, "utf-8")


def _signature(data: Path) -> dict[str, str]:
    preprocessor = Preprocessor.load(data / PREPROCESSOR)
    zeros, options = describe_predict(data / GRAPH) or ({}, {})
    # MLflow's typed columns refuse what training reads: whole numbers among floats, "NA", 2007 as a category.
    inputs = [
        {"name": name, "type": "string" if kind == "text" else "any", "required": not preprocessor.transform}
        for name, kind in preprocessor.raw_kinds.items()
    ]
    columns = with_typed_labels(in_user_terms(zeros, preprocessor, embeddings=False), preprocessor)
    outputs = [{"name": name, **_column_type(values), "required": True} for name, values in columns.items()]
    defaults = options | ({"embeddings": False} if any(name.startswith(EMBEDDING) for name in zeros) else {})
    types = {bool: "boolean", int: "long", float: "double"}
    params = [
        {"name": name, "type": types[type(value)], "default": value, "shape": None}
        for name, value in defaults.items()
    ]
    return {
        name: json.dumps(part)
        for name, part in {"inputs": inputs, "outputs": outputs, "params": params}.items()
        if part
    }


def _column_type(values: np.ndarray) -> dict[str, Any]:
    if values.ndim > 1:
        return {"type": "array", "items": _column_type(values[:, 0])}
    return {"type": _COLUMN_TYPES.get(values.dtype.kind, "string")}


@functools.cache
def _requirements() -> dict[str, str]:
    """At the versions that are installed."""
    versions = {}
    for name in SERVING_LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # as when it is tensorflow-rocm
            versions[name] = importlib.metadata.version(name)
    return versions
