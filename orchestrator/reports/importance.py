"""How much each setting matters to the score."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from orchestrator.reports.summary import number

FEWEST_RUNS = 4


def importance(values: Sequence[str | None], scores: Sequence[float]) -> float:
    """The share of the scores' variance that this setting explains by itself: its main effect.

    Any split of the runs explains some variance by chance, and the more so the more parts it has. This
    is the epsilon squared of a one-way analysis of variance, which takes that chance share off.
    """
    parts = defaultdict(list)
    for level, score in zip(_levels(values), scores, strict=True):
        parts[level].append(score)
    total = statistics.variance(scores)
    if not total or len(parts) == len(scores):
        return 0.0
    means = {level: statistics.fmean(part) for level, part in parts.items()}
    within = sum((score - means[level]) ** 2 for level, part in parts.items() for score in part)
    return max(1 - within / (len(scores) - len(parts)) / total, 0.0)


def _levels(values: Sequence[str | None]) -> Sequence[object]:
    """The values themselves, or for numbers that seldom repeat, equally full ranges of them."""
    amounts = [amount for value in values if (amount := number(value)) is not None]
    if len(amounts) < len(values) or 2 * len(set(amounts)) <= len(values):
        return values
    ranges = min(max(len(values) // 4, 2), 10)
    rank = {amount: place for place, amount in enumerate(sorted(amounts))}
    return [rank[amount] * ranges // len(values) for amount in amounts]
