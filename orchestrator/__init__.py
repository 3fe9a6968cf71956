"""Train, resume exactly, sweep and compare TensorFlow and Keras models."""

from typing import TYPE_CHECKING

from orchestrator.lazy import lazy_exports

if TYPE_CHECKING:
    from orchestrator.inference.loader import load
    from orchestrator.jobs.fit import fit
    from orchestrator.jobs.sweeps.sweep import sweep
    from orchestrator.jobs.train import train
    from orchestrator.tasks.base import Evaluation, Task, TaskSetup
    from orchestrator.tasks.sums import Sum
    from orchestrator.workloads.script.session import log

__all__ = ["Evaluation", "Sum", "Task", "TaskSetup", "fit", "load", "log", "sweep", "train"]

__getattr__ = lazy_exports(
    __name__,
    {
        "Evaluation": ".tasks.base",
        "Sum": ".tasks.sums",
        "Task": ".tasks.base",
        "TaskSetup": ".tasks.base",
        "fit": ".jobs.fit",
        "log": ".workloads.script.session",
        "sweep": ".jobs.sweeps.sweep",
        "load": ".inference.loader",
        "train": ".jobs.train",
    },
)
