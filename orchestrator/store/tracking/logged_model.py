"""Give MLflow a run's model as a logged model, so that a version registered from it never changes.

The registry keeps only a pointer. A logged model has a folder of its own, and each time that a run finishes
it logs another. MLflow takes `runs:/RUN_ID/model` for the newest, and registers that one's own address.
"""

import hashlib
from pathlib import Path
from typing import Any

from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import Artifacts, stamps
from orchestrator.store.tracking.store import Store, write_once

FOLDER = "model"  # among the run's files, and the logged model's name
_DESCRIPTION = "MLmodel"  # it holds a new UUID each time that it is written
_DIGEST_TAG = "orchestrator.description_sha256"
_UNSUPPORTED = ("ENDPOINT_NOT_FOUND", "FEATURE_DISABLED", "NOT_IMPLEMENTED")


def is_in_model(name: str) -> bool:
    """Return whether this file of a run is part of its model."""
    return name.startswith(f"{FOLDER}/")


def log_model(store: Store, run_id: str, files: Path) -> bool:
    """Log the model among a run's `files`, if it has one. This is safe to repeat after any failure.

    Returns:
        False if the server has no logged models, as before MLflow 3.
    """
    from mlflow.exceptions import MlflowException

    source = files / FOLDER
    if not (source / _DESCRIPTION).exists():
        return True
    digest = hashlib.sha256((source / _DESCRIPTION).read_bytes()).hexdigest()
    try:
        model = _find_or_create(store, run_id, digest)
    except MlflowException as error:
        if error.error_code in _UNSUPPORTED:
            return False
        raise
    artifacts = Artifacts(store, model.artifact_location)
    is_ready = model.status == "READY"
    missing = set(stamps(source))
    if is_ready:
        missing -= set(artifacts.names())
    # The description goes last, so that a model which loads is whole.
    for name in sorted(missing, key=lambda name: name == _DESCRIPTION):
        artifacts.put(source / name, name)
    if not is_ready:
        store.client.finalize_logged_model(model.model_id, "READY")
    return True


def _find_or_create(store: Store, run_id: str, digest: str) -> Any:
    from mlflow.entities import LoggedModelOutput

    client = store.client
    run = client.get_run(run_id)
    experiment_id = run.info.experiment_id

    def find() -> Any:
        found = client.search_logged_models([experiment_id], f"source_run_id = '{run_id}'")
        return next((model for model in found if model.tags.get(_DIGEST_TAG) == digest), None)

    def create() -> Any:
        return client.create_logged_model(experiment_id, FOLDER, run_id, {_DIGEST_TAG: digest})

    model = find() or write_once(create, find)
    outputs = run.outputs.model_outputs if run.outputs else []
    if not any(output.model_id == model.model_id for output in outputs):
        # Of a run's models, `register_model` takes the one with the highest step.
        step = int(run.data.tags.get(tags.STEPS, 0))
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step)])
    return model


def versions_that_follow(store: Store, run_id: str) -> list[str]:
    """Name the registered versions that point at the run itself, and so would change with its model."""
    from mlflow.exceptions import MlflowException

    try:
        versions = store.client.search_model_versions(f"source_path LIKE '%{run_id}%'")
    except MlflowException as error:
        if error.error_code in _UNSUPPORTED:
            return []
        raise
    return [
        f"{version.name} version {version.version}"
        for version in versions
        if version.source.rstrip("/").endswith(f"/{FOLDER}")
    ]
