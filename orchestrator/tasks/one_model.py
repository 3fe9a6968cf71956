"""What the tasks of labels, tags, masks, arrays and several targets have in common."""

from typing import Any

import tensorflow as tf

from orchestrator.data.fields import TARGET
from orchestrator.errors import UserError
from orchestrator.tasks.base import Task, TaskSetup, kind_of_target
from orchestrator.tasks.inputs import Choice


class OneModel(Task):
    """A task that trains the config's model on one kind of target, which `target_kind` names."""

    target_kind: str
    how_to_choose: str = ""

    def __init__(
        self,
        scale_images: Choice = "auto",
        scale_numbers: Choice = "auto",
        ignore_methods: list[str] | None = None,
    ) -> None:
        self.scale_images = scale_images
        self.scale_numbers = scale_numbers
        self.ignore_methods = ignore_methods or self.ignore_methods

    def build_model(self, setup: TaskSetup, **inferred: Any) -> Any:
        """Build the model and the optimizer, and return the model's output for the example.

        Raises:
            UserError: The data has another kind of target.
        """
        if kind_of_target(setup.fields) != self.target_kind:
            fix = self.how_to_choose or f"Set data.target, with data.target_kind={self.target_kind}."
            raise UserError(f"The task {type(self).__name__} does not suit this target.\n{fix}")
        self.target = setup.fields[TARGET]
        self.models = {"model": setup.make_model(outputs=self.target.outputs, **inferred)}
        self.optimizers = {"optimizer": setup.make_optimizer()}
        output = self._model_output(setup.example)
        self.choose_scaling(setup)
        return output

    def require_shape(self, output: Any, shape: tuple[int, ...], what: str, fix: str = "") -> None:
        """Raise `UserError` unless each row of the output has this shape, which gives `what`."""
        if not tf.is_tensor(output) or tuple(output.shape[1:]) != shape:
            raise UserError(
                f"The model gives {describe_output(output)}, and must give {what}: {(None, *shape)}.\n"
                f"An argument named outputs receives the last number. {fix}".strip()
            )


def describe_output(output: Any) -> str:
    if hasattr(output, "shape"):
        return f"shape {(None, *output.shape[1:])}"
    return type(output).__name__
