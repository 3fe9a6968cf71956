"""All that a run keeps of a pretrained encoder, besides its weights."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from orchestrator.data.presets.tokenizer import PresetTokenizer
from orchestrator.data.read.sources.fingerprint import digest_of

POOLINGS = ("mean", "cls", "max")


@dataclass(frozen=True)
class Pixels:
    """How an image is made fit for the encoder.

    Its short side is resized to `size / crop` and its middle is taken, or with a `crop` of 0 the whole is
    squeezed. The encoder then gets each byte times `scale` plus `offset`.
    """

    size: int
    is_fixed: bool  # whether the encoder takes no other size
    crop: float
    resampling: str
    scale: Sequence[float]
    offset: Sequence[float]


@dataclass(frozen=True)
class Preset:
    """A pretrained encoder, which has either `pixels` or a `tokenizer`.

    Attributes:
        layout: One of transformers, timm and keras.
        backbone: The name of keras-hub's class.
        config: The publisher's settings, in that layout.
    """

    name: str
    revision: str | None
    hashes: Mapping[str, str]
    layout: str
    backbone: str
    config: Mapping[str, Any]
    weight_files: Sequence[str]
    pooling: str = "mean"
    normalises: bool = False
    pixels: Pixels | None = None
    tokenizer: PresetTokenizer | None = None
    length: int = 0  # where the publisher cuts a text
    positions: int = 0  # the most tokens that the encoder takes
    joins_texts: bool = False  # whether two columns of text are read as one sequence
    # The tokens of the training rows. Only their embeddings are trained, or all if this is None.
    trained_tokens: Sequence[int] | None = field(default=None, repr=False)

    @property
    def digest(self) -> str:
        """A hash that is equal for presets whose files have the same bytes."""
        return digest_of(self.hashes)

    def token_limit(self, asked: int | None, texts: int) -> int:
        """Return the most tokens for each of this many texts in a row."""
        positions = self.positions
        if self.joins_texts:
            positions //= texts
        return min(asked or self.length, positions)

    def as_json(self) -> dict[str, Any]:
        """Return the preset as plain values, without the tokenizer's file."""
        values = dict(vars(self))
        if self.pixels:
            values["pixels"] = dataclasses.asdict(self.pixels)
        if self.tokenizer:
            values["tokenizer"] = dataclasses.asdict(self.tokenizer)
            del values["tokenizer"]["model"]
        return values

    @classmethod
    def from_json(cls, values: Mapping[str, Any], tokenizer_file: bytes = b"") -> Self:
        values = dict(values)
        if values["pixels"]:
            values["pixels"] = Pixels(**values["pixels"])
        if values["tokenizer"]:
            values["tokenizer"] = PresetTokenizer(tokenizer_file, **values["tokenizer"])
        return cls(**values)
