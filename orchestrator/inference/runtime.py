"""What runs a model on encoded arrays: its stored graph, onnxruntime or LiteRT."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from orchestrator.data.fields import Batch

Options = Mapping[str, int | float]


class Runtime(Protocol):
    @property
    def options(self) -> Options:
        """Return the task's `predict_options` that can be chosen, with their defaults."""

    @property
    def output_names(self) -> Sequence[str]: ...

    def run(self, batch: Batch, options: Options) -> Batch:
        """Return the outputs of the task's `predict`. `batch` may also hold the target."""


def typed_inputs(batch: Batch, types: Mapping[str, Any]) -> Batch:
    """Return the arrays that a model takes, each in the type that it takes."""
    return {name: batch[name].astype(kind, copy=False) for name, kind in types.items()}


def cause_of(error: BaseException) -> str:
    """Return one line of another library's error, which may hold a whole graph, as part of a sentence."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line[:300].rstrip(". ") or type(error).__name__
