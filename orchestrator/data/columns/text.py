"""A column of text, as subword ids."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data import limits
from orchestrator.data.columns.base import Column, Encoded, as_text, matches, reasons
from orchestrator.data.columns.lists import cut_remark
from orchestrator.data.fields import Field
from orchestrator.data.tokenizer import Tokenizer

# No subword is nearly this long, so the rest of a long text need not be tokenised just to be cut.
_CHARACTERS_PER_TOKEN = 64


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
        sizes = pc.binary_length(text).to_numpy()
        rejected |= reasons(
            sizes > limits.FIELD_BYTES,
            f"{self.name} is longer than the limit of {limits.FIELD_BYTES:,} bytes",
        )
        enough = _CHARACTERS_PER_TOKEN * self.max_tokens
        if sizes.max(initial=0) > enough:
            text = pc.utf8_slice_codeunits(text, 0, enough)
        ids = self.tokenizer.encode(text)
        cut = (np.diff(ids.offsets) > self.max_tokens) | (pc.binary_length(text).to_numpy() < sizes)
        return Encoded(ids.cut(self.max_tokens), rejected, {cut_remark(self.max_tokens): cut})

    def unusable(self, cells: pa.Array) -> dict[int, str]:
        return reasons(matches(as_text(cells), r"[\x00-\x20]*"), f"the target {self.name} is missing")

    def describe(self) -> str:
        return f"text, {self.tokenizer.size:,} subwords"
