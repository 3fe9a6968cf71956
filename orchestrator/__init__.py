"""Train, resume exactly, sweep and compare TensorFlow and Keras models."""

from typing import TYPE_CHECKING

from orchestrator.lazy import lazy_exports

if TYPE_CHECKING:
    from orchestrator.inference.loader import load
    from orchestrator.run.train import train
    from orchestrator.scripts.api import fit
    from orchestrator.scripts.session import log
    from orchestrator.sweeps.sweep import sweep
    from orchestrator.tasks.base import Evaluation, Task, TaskSetup
    from orchestrator.tasks.sums import Sum

__all__ = ["Evaluation", "Sum", "Task", "TaskSetup", "fit", "load", "log", "sweep", "train"]

__getattr__ = lazy_exports(
    __name__,
    {
        "Evaluation": ".tasks.base",
        "Sum": ".tasks.sums",
        "Task": ".tasks.base",
        "TaskSetup": ".tasks.base",
        "fit": ".scripts.api",
        "log": ".scripts.session",
        "sweep": ".sweeps.sweep",
        "load": ".inference.loader",
        "train": ".run.train",
    },
)
