"""Train, resume exactly, sweep and compare TensorFlow and Keras models."""

from typing import TYPE_CHECKING

from orchestrator.lazy import lazy_exports

if TYPE_CHECKING:
    from orchestrator.inference.loader import load
    from orchestrator.run.train import train
    from orchestrator.tasks.base import Task, TaskSetup
    from orchestrator.tasks.evaluation_event import Evaluation
    from orchestrator.tasks.sums import Sum

__all__ = ["Evaluation", "Sum", "Task", "TaskSetup", "load", "train"]

__getattr__ = lazy_exports(
    __name__,
    {
        "Evaluation": ".tasks.evaluation_event",
        "Sum": ".tasks.sums",
        "Task": ".tasks.base",
        "TaskSetup": ".tasks.base",
        "load": ".inference.loader",
        "train": ".run.train",
    },
)
