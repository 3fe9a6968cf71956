"""What a format of `export` provides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from orchestrator.data.fields import Batch
from orchestrator.inference.runtime import Runtime

if TYPE_CHECKING:
    from orchestrator.inference.reference import ReferenceModel

MODEL_FOLDER = "MODEL_FOLDER"  # in a `usage`, it stands for the folder that has the file


class NotConvertible(Exception):
    """The format cannot hold this model. The message says why."""


class OpenedFile(Runtime, Protocol):
    description: str  # what runs it, and where


@dataclass(frozen=True)
class Written:
    """`run` answers from the file as it lies on the disk. `usage` is the README's part on that file."""

    run: Callable[[Batch], Batch]
    usage: str


@dataclass(frozen=True)
class ExportFormat:
    """A format with `open` is a conversion: the export predicts from its `file`, with `libraries` in place
    of TensorFlow. Any other export also holds the run's graph and weights, and predicts from those."""

    name: str
    file: str
    write: Callable[["ReferenceModel", Path], Written]  # gets the path of `file`
    open: Callable[[Path, str | None], OpenedFile] | None = None  # gets that path, and the provider
    libraries: Sequence[str] = ()
    has_providers: bool = False
    require_converter: Callable[[], None] = lambda: None
