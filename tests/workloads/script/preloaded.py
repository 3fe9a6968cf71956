"""The slow imports of `launch.py`'s processes. None of them starts TensorFlow's runtime or a thread."""

import gc
import importlib

from orchestrator.compat.mlflow import import_mlflow
from orchestrator.runtime.devices.process_state import state

state.choose_kernels()
import_mlflow()
for name in (
    *("tensorflow", "keras", "sklearn.datasets", "sklearn.model_selection", "pandas"),
    *(
        "mlflow.store.tracking.sqlalchemy_store",
        "orchestrator.jobs.run",
        "orchestrator.workloads.script.fit.dispatch",
    ),
    "orchestrator.workloads.script.final_model",
):
    importlib.import_module(name)
gc.freeze()
