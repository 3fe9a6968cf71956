"""A GPU, whoever made it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Gpu:
    backend: Literal["CUDA", "ROCm", "plug-in"]
    index: int  # among the GPUs within the user's mask
    name: str
    identity: str  # the same in every process on the machine, whatever its mask
    mask_entry: str  # what names this GPU in a visibility mask
    total_bytes: int | None = None
    free_bytes: int | None = None
    integrated: bool = False
    capability: tuple[int, int] | None = None  # NVIDIA's compute capability
    unmasked_index: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        if self.unmasked_index in (None, self.index):
            return f"GPU {self.index} ({self.name})"
        return f"GPU {self.index} ({self.name}, the machine's card {self.unmasked_index})"


@dataclass(frozen=True)
class Usage:
    busy_percent: float
    used_bytes: int


def listed_gpus(gpus: Iterable[Gpu]) -> str:
    return ", ".join(map(str, gpus))
