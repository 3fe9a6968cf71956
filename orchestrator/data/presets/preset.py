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
    """An image's short side is resized to `size / crop` and its middle is taken, or with a `crop` of 0 the
    whole is squeezed. The encoder then gets each byte times `scale` plus `offset`."""

    size: int
    is_fixed: bool  # whether the encoder takes no other size
    crop: float
    resampling: str
    scale: Sequence[float]
    offset: Sequence[float]


@dataclass(frozen=True)
class Preset:
    """`config` is the publisher's, in the `layout` of transformers, timm or keras. `backbone` names the
    class of keras-hub. An encoder has either `pixels` or a `tokenizer`."""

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
        """Equal for presets whose files have the same bytes."""
        return digest_of(self.hashes)

    def token_limit(self, asked: int | None, texts: int) -> int:
        """The most tokens for each of this many texts in a row."""
        return min(asked or self.length, self.positions // (texts if self.joins_texts else 1))

    def as_json(self) -> dict[str, Any]:
        """Without the tokenizer's file."""
        values = {entry.name: getattr(self, entry.name) for entry in dataclasses.fields(self)}
        tokenizer = self.tokenizer and dataclasses.asdict(self.tokenizer)
        return values | {
            "pixels": self.pixels and dataclasses.asdict(self.pixels),
            "tokenizer": tokenizer and {name: value for name, value in tokenizer.items() if name != "model"},
        }

    @classmethod
    def from_json(cls, values: Mapping[str, Any], tokenizer_file: bytes = b"") -> Self:
        parts = {
            "pixels": values["pixels"] and Pixels(**values["pixels"]),
            "tokenizer": values["tokenizer"] and PresetTokenizer(tokenizer_file, **values["tokenizer"]),
        }
        return cls(**{**values, **parts})
