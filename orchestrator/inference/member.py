"""One set of weights with its own preprocessing: a run's model, or one fold of a cross-validation."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.config.user_code import code_root
from orchestrator.data.batches import in_order
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.columns.records import Records
from orchestrator.data.fields import Batch, Rows, row_count
from orchestrator.errors import UserError
from orchestrator.inference.model_files import CODE
from orchestrator.inference.runtime import Options, Runtime


@dataclasses.dataclass(eq=False)
class Member:
    """A member encodes raw rows, and runs its model on them. A model has one, or one for each fold."""

    address: str  # how a user names it alone
    step: int
    parts: Mapping[str, Path]
    preprocessor: Preprocessor
    runtime: Runtime
    batch_size: int

    def encode(self, data: Any, with_target: bool = False, may_skip: bool = True) -> Iterable[Rows]:
        """Encode a path or rows in memory, in pieces."""
        if isinstance(data, str | os.PathLike):
            return (piece.rows for piece in self.read(data, with_target, may_skip) if piece.kept.any())
        inputs = self.preprocessor.raw_kinds
        if hasattr(data, "iloc") and hasattr(data, "columns"):
            # Column by column: Arrow refuses a whole DataFrame for one column of mixed values.
            data = {
                name: cells.astype(object).where(cells.notna(), None).tolist() for name, cells in data.items()
            }
        elif isinstance(data, Mapping) and any(map(np.isscalar, data.values())):
            data = [data]
        elif with_target and isinstance(data, tuple) and len(data) == len(inputs) + 1:
            data = dict(zip([*inputs, self.preprocessor.target], data, strict=True))  # Keras's (x, y)
        if not hasattr(data, "__len__"):
            raise UserError(f"Cannot take rows from {type(data).__name__}. Pass a list, also for one row.")
        columns = data.values() if isinstance(data, Mapping) else [data]
        if not all(map(len, columns)):
            raise UserError("The input has no rows.")
        with self.own_code():
            return [self.preprocessor.encode(data, with_target)]

    def read(
        self, path: str | os.PathLike[str], with_target: bool = False, may_skip: bool = True
    ) -> Iterator[Records]:
        """Yield a file's own columns beside their encoding, piece by piece."""
        preprocessor = self.preprocessor
        if not may_skip:
            preprocessor = dataclasses.replace(preprocessor, skips_bad_rows=False)
        pieces = preprocessor.records(os.path.expanduser(path), with_target)
        has_rows = False
        while True:
            with self.own_code():  # not across the yield: the caller may run other code there
                piece = next(pieces, None)
            if piece is None:
                break
            if piece.kept.any():
                has_rows = True
            yield piece
        if not has_rows:
            raise UserError(f"{path} has no rows.")

    def outputs(self, rows: Rows, batch_size: int, options: Options) -> Iterator[Batch]:
        """Yield the task's own outputs for each batch of the rows."""
        for batch in in_order(rows, batch_size):
            outputs = self.runtime.run(batch, options)
            for name, values in outputs.items():
                if np.shape(values)[:1] != (row_count(batch),):
                    raise UserError(
                        f"The task's predict must give {name} for each row, not {np.shape(values)}."
                    )
            yield outputs

    def batches(self, pieces: Iterable[Rows]) -> Iterator[Batch]:
        for rows in pieces:
            yield from in_order(rows, self.batch_size)

    def own_code(self) -> contextlib.AbstractContextManager[None]:
        """Take the user's modules from the run's copy."""
        if CODE in self.parts:
            return code_root(self.parts[CODE])
        return contextlib.nullcontext()
