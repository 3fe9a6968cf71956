"""What a kind of target does beyond a column: it plans itself, finds its labels, and reads predictions."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from orchestrator.data.columns.base import Column
from orchestrator.data.columns.kinds import Planner
from orchestrator.data.columns.labels import ClassTarget
from orchestrator.data.read.tables.pieces import Chunk
from orchestrator.errors import UserError

Columns = dict[str, np.ndarray]
PREDICTION = "prediction"
# Above this many classes, a column for each would bury the answer.
MOST_PROBABILITY_COLUMNS = 100
MOST_LABELS = 10_000


@dataclass(frozen=True)
class Target(Column):
    """The base of the kinds in `TARGET_TYPES`. Its fields are stored as JSON.

    A build calls `input_kinds`, `planned`, `input_columns`, `count_labels`, `with_labels` and
    `label_warnings`, then `measure` and `fitted` if it is `measured`, and `aligned_with` last.
    """

    takes_several_columns: ClassVar[bool] = False
    needs_survey: ClassVar[bool] = False  # whether `planned` looks at the evidence about its columns
    may_be_input: ClassVar[bool] = False

    @classmethod
    def input_kinds(cls, names: Sequence[str], kinds: dict[str, str | None]) -> dict[str, str | None]:
        """Of the possible inputs and the kinds that they were told, those to use for a target of `names`."""
        return kinds

    @classmethod
    def planned(cls, names: Sequence[str], inputs: Sequence[Column], planner: Planner) -> Self:
        """The target in the columns `names`, before any row is counted. May raise `UserError`."""
        raise NotImplementedError

    def is_like(self, earlier: "Target") -> bool:
        """Whether an earlier run's target, with its labels and scaling, can stand in for this planned one."""
        return type(earlier) is type(self) and earlier.sources == self.sources

    def input_columns(self, inputs: list[Column]) -> list[Column]:
        """The planned inputs, changed as this target needs them."""
        return inputs

    def count_labels(self, chunk: Chunk) -> Counter[Any]:
        """Summed over the rows of all splits for `with_labels`. The chunk has the columns of `sources`."""
        return Counter()

    def with_labels(self, counts: Counter[Any]) -> Self:
        """With the labels that were counted. Those of an earlier run stay, if they include all."""
        return self

    def label_warnings(self, counts: Counter[Any]) -> Iterable[str]:
        """About labels that the user may not have meant, from the counts that `with_labels` was given."""
        return ()

    def aligned_with(self, inputs: Sequence[Column]) -> Self:
        """With what it shares with the fitted inputs, such as their tokenizer or their size."""
        return self

    def unusable(self, cells: pa.Array) -> dict[int, str]:
        return {}  # `encode` rejects them, as it sees all the columns

    def predictions(self, outputs: Columns) -> Columns:
        """Columns in the user's terms, from the outputs that it knows. It takes those out of `outputs`."""
        return {}

    def typed(self, columns: Columns) -> Columns:
        """Its predictions as a server gives them."""
        return columns


@dataclass(frozen=True)
class LabelledTarget(Target):
    """A target with one set of labels, which are spelled and sorted as classes are."""

    values: Sequence[str] = ()
    fold_case: bool = True

    @property
    def classes(self) -> list[str]:
        return list(self.values)

    @property
    def as_classes(self) -> ClassTarget:
        return ClassTarget(self.name, self.values, self.fold_case)

    def with_labels(self, counts: Counter[Any]) -> Self:
        if not 0 < len(counts) <= MOST_LABELS:
            raise UserError(
                f"The target {self.name} has {len(counts):,} different labels, and may have 1 to "
                f"{MOST_LABELS:,}.\nCheck data.target and data.target_kind."
            )
        return replace(self, values=classes_for(counts, self.values, self.fold_case))

    def indices(self, labels: Iterable[str]) -> np.ndarray:
        """-1 for a label that is not known."""
        return self.as_classes.indices(labels)


def classes_for(counts: Counter[str], earlier: Sequence[str], fold_case: bool) -> list[str]:
    """The `earlier` classes if they include all that were counted, and else those counted, in order."""
    known = ClassTarget("", earlier, fold_case)
    return list(earlier if (known.indices(counts) >= 0).all() else known.with_classes(counts).values)


def class_columns(
    probabilities: np.ndarray, classes: Sequence[str], threshold: np.ndarray | None = None, suffix: str = ""
) -> Columns:
    """The chosen label and the probabilities. From `threshold` up, the second of two classes is chosen."""
    count = probabilities.shape[1]
    labels = classes if len(classes) == count else [str(index) for index in range(count)]
    chosen = probabilities.argmax(axis=1) if threshold is None else (probabilities[:, 1] >= threshold) * 1
    return {
        PREDICTION + suffix: np.array(labels, object)[chosen],
        f"probability{suffix}": probabilities[np.arange(len(chosen)), chosen],
    } | probability_columns(probabilities, labels, suffix)


def probability_columns(probabilities: np.ndarray, labels: Sequence[str], suffix: str = "") -> Columns:
    shown = labels if len(labels) <= MOST_PROBABILITY_COLUMNS else ()
    return {f"probability{suffix}_{label}": probabilities[:, index] for index, label in enumerate(shown)}


def label_lists(labels: Sequence[str], rows: Iterable[np.ndarray]) -> np.ndarray:
    """An array with a list of labels in each cell, from each row's indices."""
    names = np.array(labels, object)
    return np.fromiter((names[indices].tolist() for indices in rows), object)


def side_by_side(chunk: Chunk, names: Sequence[str], own: Mapping[str, pa.Array] | None = None) -> pa.Array:
    """Several columns as the cells of one, with a field for each. `own` replaces those of the chunk."""
    columns = [own[name] if own and name in own else chunk.column(name) for name in names]
    return pa.StructArray.from_arrays(columns, [str(index) for index in range(len(names))])


def metric_name(name: str) -> str:
    """A column's name without the characters that MLflow refuses in a metric's."""
    return re.sub(r"[^\w\-]+", "_", name)
