"""Columns of lists: token ids, and a user's arrays."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.cache.arrays import Ragged, id_type, offsets_of
from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.columns.number_text import read_numbers
from orchestrator.data.fields import UNKNOWN, Field
from orchestrator.data.read.tables.arrays import (
    flags,
    is_list,
    is_number,
    is_tensor,
    matches,
    present_text,
    reasons,
    tensor_values,
)
from orchestrator.errors import UserError

_ITEM = r"([+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|nan|NaN)"
_ITEMS = rf"\s*({_ITEM}([\s,]+{_ITEM})*)?\s*"
LIST_TEXT = rf"\[{_ITEMS}\]"


def read_lists(cells: pa.Array) -> tuple[Ragged, np.ndarray]:
    """Read each row's numbers from lists, arrays or text such as [1, 2].

    Also mark the rows that hold no list.
    """
    unreadable = np.zeros(len(cells), bool)
    if is_tensor(cells):
        cells = cells.storage
    innermost = cells.type
    while is_list(innermost):
        innermost = innermost.value_type
    if not is_list(cells.type) or not (is_number(innermost) or innermost in (pa.bool_(), pa.null())):
        text = present_text(cells)
        readable = matches(text, f"{LIST_TEXT}|{_ITEMS}")
        unreadable = flags(text.is_valid()) & ~readable
        bare = pc.ascii_trim_whitespace(pc.replace_substring_regex(text, r"[\[\],]", " "))
        cells = pc.ascii_split_whitespace(pc.if_else(readable & flags(pc.not_equal(bare, "")), bare, None))
    offsets = np.arange(len(cells) + 1)
    while is_list(cells.type):
        offsets = offsets_of(pc.list_value_length(cells).fill_null(0).to_numpy())[offsets]
        cells = cells.flatten()
    values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return Ragged(values, offsets), unreadable


def id_spelling(cells: pa.Array) -> str | None:
    """Return `lists` if nearly all cells are like [4, 17, 9], `bare` if like 4 17 9, and else None."""
    if is_tensor(cells) and len(cells.type.shape) != 1:
        return None
    if is_tensor(cells) or is_list(cells.type):
        if pa.types.is_integer(cells.type.value_type):
            return "lists"
        return None
    text = present_text(cells).drop_null()
    if not len(text):
        return None
    if matches(text, r"\[[\d\s,]*\]").mean() >= 0.9:
        return "lists"
    if matches(text, r"\d+([\s,]+\d+)*").mean() >= 0.9 and matches(text, r".*\s.*").mean() > 0.5:
        return "bare"
    return None


def cut_remark(longest: int) -> str:
    return f"has more than {longest} tokens, and is cut there; data.max_tokens sets the length"


@dataclass(frozen=True)
class TokensColumn(Column):
    """The user's own ids, unchanged. 0 is padding, and ids beyond those of the training rows are UNKNOWN."""

    max_tokens: int
    size: int = 2**31

    kind = "tokens"
    measured = True

    def measure(self, cells: pa.Array) -> Counter[int]:
        ids = self.encode(cells).values
        assert isinstance(ids, Ragged)
        return Counter([int(ids.values.max(initial=UNKNOWN))])

    def fitted(self, total: Counter[int]) -> Self:
        return replace(self, size=max(total) + 1)

    def field(self) -> Field:
        return Field("tokens", (None,), "int32", (self.size,))

    def encode(self, cells: pa.Array) -> Encoded:
        lists, unreadable = read_lists(cells)
        values = lists.values

        def rows_with(marked: np.ndarray) -> np.ndarray:
            return np.diff(offsets_of(marked)[lists.offsets]) > 0

        invalid = ~((values >= 0) & (values < 2**31) & (values == np.trunc(values)))
        unseen = values >= self.size
        ids = np.where(invalid | unseen, UNKNOWN, values).astype(id_type(self.size))
        return Encoded(
            Ragged(ids, lists.offsets).cut(self.max_tokens),
            reasons(unreadable | rows_with(invalid), f"{self.name} is not a list of ids from 0 up"),
            {
                cut_remark(self.max_tokens): np.diff(lists.offsets) > self.max_tokens,
                f"hold ids above those of the training rows, which become {UNKNOWN}": rows_with(unseen),
            },
        )

    def describe(self) -> str:
        return f"token ids below {self.size:,}"


@dataclass(frozen=True)
class ArrayColumn(Column):
    shape: Sequence[int] = ()
    dtype: str = "float32"

    kind = "array"

    def field(self) -> Field:
        return Field("array", tuple(self.shape), self.dtype)

    def encode(self, cells: pa.Array) -> Encoded:
        size = math.prod(self.shape)
        if not size:
            raise UserError(
                f"{self.name} holds mostly empty lists.\nLeave it out with 'data.kinds=[{self.name}:ignore]'."
            )
        values = np.zeros((len(cells), size), self.dtype)
        fits = np.ones(len(cells), bool)
        unreadable = np.zeros(len(cells), bool)
        if is_tensor(cells) and cells.storage.type.list_size == size and not cells.null_count:
            given = tensor_values(cells).reshape(-1, size)
        elif not self.shape:
            readings = read_numbers(cells)
            given = readings.values("point")
            unreadable = readings.unreadable
            if pa.types.is_integer(cells.type) and not cells.null_count:
                given = cells.to_numpy()  # floats would round large integers
            given = given[:, None]
        else:
            lists, _ = read_lists(cells)
            fits = np.diff(lists.offsets) == size
            given = lists.values[fits.repeat(np.diff(lists.offsets))].reshape(-1, size)
        if values.dtype.kind != "f" and given.dtype.kind == "f":
            whole = (np.isfinite(given) & (given == np.trunc(given))).all(axis=1)
            fits[fits] = whole
            given = given[whole]
        values[fits] = given
        not_finite = np.asarray(~np.isfinite(values).all(axis=1))
        odd = {"hold NaN or infinity, which a model cannot learn from": not_finite}
        doubtful = reasons(unreadable, f"{self.name} is no number")
        reason = f"{self.name} is not an array of {self.dtype} {list(self.shape)}"
        return Encoded(values.reshape(len(cells), *self.shape), reasons(~fits, reason), odd, doubtful)

    def describe(self) -> str:
        return f"{self.dtype} {list(self.shape)}"
