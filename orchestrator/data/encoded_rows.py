"""Rows whose inputs a frozen encoder has already turned into vectors."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from orchestrator.data.cache.arrays import mixed
from orchestrator.data.fields import Batch, Rows

_KEY_FACTORS = mixed(np.arange(256)).view(np.int64) | 1


def key_factors() -> np.ndarray:
    """Return the factors of a text's ids, whose products add up to its key. Padding does not change it."""
    return _KEY_FACTORS


def key_field(text: str) -> str:
    """Name the field in which a batch has the keys of a text whose ids it no longer has."""
    return f"{text}_key"


@dataclass(frozen=True)
class EncodedRows:
    """Rows in which each field of `vectors` has those in place of its ids or pixels.

    An image has [width], and a pooled text [1, width]. With `offsets` there is a vector for each token,
    and those of row `i` start at `offsets[i]`.
    """

    rows: Rows
    vectors: Mapping[str, np.ndarray]
    offsets: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: np.ndarray, widths: Mapping[str, int] | None = None) -> Batch:
        batch = self.rows.take(rows, widths)
        for name, vectors in self.vectors.items():
            raw = batch[name]
            if self.offsets is not None:
                places = np.minimum(self.offsets[rows, None] + np.arange(raw.shape[1]), len(vectors) - 1)
                batch[name] = vectors[places] * (raw != 0)[..., None]
            elif raw.ndim == 2:
                batch[name] = vectors[rows, None]
                batch[key_field(name)] = (raw * np.resize(_KEY_FACTORS, raw.shape[1])).sum(axis=1)
            else:
                batch[name] = vectors[rows]
        return batch

    def lengths(self, field: str, rows: np.ndarray) -> np.ndarray:
        return self.rows.lengths(field, rows)
