"""What every kind of column can do, and a column's cells as text."""

import functools
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.arrays import cell_text
from orchestrator.data.fields import Field
from orchestrator.data.store import Ragged

MISSING_MARKS = (
    *("", "?", "-", "--", "–", "—", ".", "NA", "na", "N/A", "n/a", "N.A.", "n.a.", "#N/A", "<NA>", "\\N"),
    *("NaN", "nan", "NAN", "NaT", "null", "NULL", "Null", "None", "none", "#DIV/0!", "#VALUE!"),
)


@dataclass(frozen=True)
class Encoded:
    """`rejected` gives the reason for each row that cannot be used. `odd` marks rows that are used, but
    deserve a word, under the words to say. `doubtful` rows are used in training and refused in prediction."""

    values: np.ndarray | Ragged
    rejected: dict[int, str] = field(default_factory=dict)
    odd: dict[str, np.ndarray] = field(default_factory=dict)
    doubtful: dict[int, str] = field(default_factory=dict)

    @property
    def fixed(self) -> np.ndarray:
        assert isinstance(self.values, np.ndarray)
        return self.values


@dataclass(frozen=True)
class Column:
    """A column starts as a plan. `fitted` completes it from the sum of `measure` over the training rows."""

    name: str

    kind: ClassVar[str]
    measured: ClassVar[bool] = False

    def measure(self, cells: pa.Array) -> Any:
        raise NotImplementedError

    def fitted(self, total: Any) -> Self:
        raise NotImplementedError

    def field(self) -> Field:
        raise NotImplementedError

    def encode(self, cells: pa.Array) -> Encoded:
        raise NotImplementedError

    def unusable(self, cells: pa.Array) -> dict[int, str]:
        """For a target: the rows that have none, which is known before anything is fitted."""
        return self.encode(cells).rejected

    def describe(self) -> str:
        return self.kind


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def as_text(cells: pa.Array) -> pa.Array:
    """Any cells as text, with nothing for a missing one."""
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    try:
        if is_list(cells.type):
            cells = pc.binary_join(cells.cast(pa.large_list(pa.string())), " ")
        text = cells.cast(pa.large_string())
        return text.fill_null("") if text.null_count else text
    except pa.ArrowException:
        return pa.array(map(cell_text, cells.to_pylist()), pa.large_string())


def text_bytes(text: pa.Array) -> Ragged:
    """The bytes of a large string array, without a copy."""
    offsets = np.frombuffer(text.buffers()[1], np.int64, len(text) + 1, 8 * text.offset)
    data = np.frombuffer(text.buffers()[2] or b"", np.uint8)
    return Ragged(data[offsets[0] : offsets[-1]], offsets - offsets[0])


def trimmed(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(as_text(cells))


def present_text(cells: pa.Array) -> pa.Array:
    """Trimmed text, with null for the usual marks of a missing number or date."""
    text = trimmed(cells)
    missing = pc.is_in(text, _missing_marks())
    return pc.if_else(missing, None, text) if missing.true_count else text


@functools.cache
def _missing_marks() -> pa.Array:
    # Made on first use: Arrow imports pandas for its first array, which opening a store need not wait for.
    return pa.array(MISSING_MARKS, pa.large_string())


def flags(truths: pa.Array) -> np.ndarray:
    return (truths.fill_null(False) if truths.null_count else truths).to_numpy(zero_copy_only=False)


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return flags(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def reasons(rows: np.ndarray, reason: str) -> dict[int, str]:
    return dict.fromkeys(np.flatnonzero(rows).tolist(), reason)


def shown(cell: pa.Scalar) -> str:
    text = cell_text(cell.as_py())
    return repr(text if len(text) <= 40 else f"{text[:40]}...")
