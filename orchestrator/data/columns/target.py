"""What every kind of target can do: plan itself, find its labels, and read a task's predictions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from orchestrator.data.columns.base import Column
from orchestrator.data.columns.kinds import Planner
from orchestrator.data.columns.labels import Labels
from orchestrator.data.read.tables.pieces import Chunk
from orchestrator.errors import UserError

Columns = dict[str, np.ndarray]
Kinds = dict[str, str | None]  # each possible input, with its kind where the settings give one
PREDICTION = "prediction"
# Above this many classes, a column for each would bury the answer.
MOST_PROBABILITY_COLUMNS = 100
MOST_LABELS = 10_000


@dataclass(frozen=True)
class Target(Column):
    """The base of every kind in `TARGET_TYPES`. Its fields are stored as JSON.

    A build calls `input_kinds`, `planned` and `input_columns`, then `unusable` and `strata` while it draws
    the splits. It calls `count_labels`, `with_labels` and `label_warnings` if the target `counts_labels`,
    `measure` and `fitted` if it is `measured`, and `aligned_with` last.
    """

    takes_several_columns: ClassVar[bool] = False
    needs_survey: ClassVar[bool] = False  # whether `planned` looks at the evidence about its columns
    may_be_input: ClassVar[bool] = False
    takes_kinds: ClassVar[bool] = False  # whether `data.kinds` may name its columns
    counts_labels: ClassVar[bool] = False

    @classmethod
    def input_kinds(cls, names: Sequence[str], kinds: Kinds) -> Kinds:
        """Choose among the possible inputs, for a target in the columns `names`."""
        return kinds

    @classmethod
    def planned(cls, names: Sequence[str], inputs: Sequence[Column], planner: Planner) -> Self:
        """Make the target in the columns `names`, before any row is counted. It may raise `UserError`."""
        raise NotImplementedError

    @property
    def classes(self) -> list[str]:
        """Return the labels, if there is one set of them."""
        return []

    @property
    def mean_and_scale(self) -> tuple[Any, Any]:
        """Return what turns a stored value back into the user's units."""
        return 0.0, 1.0

    def is_like(self, earlier: "Target") -> bool:
        """Whether an earlier run's target, with its labels and scaling, can stand in for this planned one."""
        return type(earlier) is type(self) and earlier.sources == self.sources

    def input_columns(self, inputs: list[Column]) -> list[Column]:
        """Return the planned inputs, changed as this target needs them."""
        return inputs

    def unusable(self, cells: pa.Array) -> dict[int, str]:
        """Say why rows have no target, if the column `name` shows it before anything is fitted.

        Such rows are set aside before the splits are drawn. `encode` rejects the others later.
        """
        return {}

    def strata(self, cells: pa.Array) -> tuple[list[str], np.ndarray] | None:
        """Return the distinct labels and each row's index among them, if splits are drawn by label."""
        return None

    def count_labels(self, chunk: Chunk) -> Counter[Any]:
        """Count the labels in the columns of `sources`. `with_labels` gets the sum over all splits."""
        raise NotImplementedError

    def with_labels(self, counts: Counter[Any]) -> Self:
        """Take the labels that were counted. Those of an earlier run stay, if they include all."""
        raise NotImplementedError

    def label_warnings(self, counts: Counter[Any]) -> Iterable[str]:
        """Warn of labels that the user may not have meant, from the counts that `with_labels` was given."""
        return ()

    def aligned_with(self, inputs: Sequence[Column]) -> Self:
        """Take what the target shares with the fitted inputs, such as their tokenizer or their size."""
        return self

    def predictions(self, outputs: Columns) -> Columns:
        """Take the outputs that the target knows out of `outputs`, and return them in the user's terms."""
        return {}

    def as_served(self, columns: Columns) -> Columns:
        """Give the predictions the types that a server answers with."""
        return columns


@dataclass(frozen=True)
class LabelledTarget(Target, Labels):
    """A target with one set of labels."""

    counts_labels = True

    @property
    def classes(self) -> list[str]:
        return list(self.values)

    def with_labels(self, counts: Counter[Any]) -> Self:
        if not 0 < len(counts) <= MOST_LABELS:
            raise UserError(
                f"The target {self.name} has {len(counts):,} different labels, and may have 1 to "
                f"{MOST_LABELS:,}.\nCheck data.target and data.target_kind."
            )
        return replace(self, values=self.covering(counts))


def class_columns(
    probabilities: np.ndarray, classes: Sequence[str], threshold: np.ndarray | None = None, suffix: str = ""
) -> Columns:
    """Return the chosen label and the probabilities. From `threshold` up, the second class is chosen."""
    if len(classes) != probabilities.shape[1]:
        classes = list(map(str, range(probabilities.shape[1])))
    if threshold is None:
        chosen = probabilities.argmax(axis=1)
    else:
        chosen = (probabilities[:, 1] >= threshold).astype(int)
    return {
        PREDICTION + suffix: np.array(classes, object)[chosen],
        f"probability{suffix}": probabilities[np.arange(len(chosen)), chosen],
    } | probability_columns(probabilities, classes, suffix)


def probability_columns(probabilities: np.ndarray, labels: Sequence[str], suffix: str = "") -> Columns:
    if len(labels) > MOST_PROBABILITY_COLUMNS:
        return {}
    return {f"probability{suffix}_{label}": probabilities[:, index] for index, label in enumerate(labels)}


def label_lists(labels: Sequence[str], rows: Iterable[np.ndarray]) -> np.ndarray:
    """Turn each row's indices into a list of labels, in one cell of an array."""
    names = np.array(labels, object)
    return np.fromiter((names[indices].tolist() for indices in rows), object)


def side_by_side(*columns: pa.Array) -> pa.Array:
    """Join several columns as the cells of one, with a field for each."""
    return pa.StructArray.from_arrays(columns, list(map(str, range(len(columns)))))


def counts_under(counts: Counter[Any], *prefix: Any) -> Counter[Any]:
    """Take the counts whose keys are `prefix` and one more item, and return them by that item."""
    return Counter({key[-1]: rows for key, rows in counts.items() if key[:-1] == prefix})
