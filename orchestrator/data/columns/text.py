"""A column of text, as subword ids."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data import limits
from orchestrator.data.columns.base import Column, Encoded, as_text, flags, matches, reasons
from orchestrator.data.columns.lists import cut_remark
from orchestrator.data.fields import Field
from orchestrator.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class TextColumn(Column):
    max_tokens: int
    is_target: bool = False
    tokenizer: Tokenizer = dataclasses.field(default=Tokenizer(b""), repr=False)

    kind = "text"

    def field(self) -> Field:
        return Field("tokens", (None,), "int32", (self.tokenizer.size,))

    def encode(self, cells: pa.Array) -> Encoded:
        text = as_text(cells)
        rejected = self.unusable(text) if self.is_target else {}
        too_long = flags(pc.greater(pc.binary_length(text), limits.FIELD_BYTES))
        if too_long.any():
            rejected |= reasons(
                too_long, f"{self.name} is longer than the limit of {limits.FIELD_BYTES:,} bytes"
            )
            text = pc.if_else(too_long, "", text)
        ids = self.tokenizer.encode(text)
        odd = {cut_remark(self.max_tokens): np.diff(ids.offsets) > self.max_tokens}
        return Encoded(ids.cut(self.max_tokens), rejected, odd)

    def unusable(self, cells: pa.Array) -> dict[int, str]:
        return reasons(matches(as_text(cells), r"[\x00-\x20]*"), f"the target {self.name} is missing")

    def describe(self) -> str:
        return f"text, {self.tokenizer.size:,} subwords"
