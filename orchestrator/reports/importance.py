"""How much each setting matters to the score."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from orchestrator.reports.summary import number

FEWEST_RUNS = 4


def importances(settings: Mapping[str, Sequence[str | None]], scores: Sequence[float]) -> dict[str, float]:
    """The share of the scores' variance that each setting explains, largest first.

    The strongest setting's effect is taken out before the next is judged, so that it neither hides a
    weaker one nor counts twice. Interactions and noise make up the rest.
    """
    levels = {key: _levels(values) for key, values in settings.items()}
    shares, unexplained, residuals = {}, 1.0, list(scores)
    while levels:
        fits = {key: _fit(levels[key], residuals) for key in levels}
        strongest = max(fits, key=lambda key: fits[key][0])
        share, residuals = fits[strongest]
        if share * unexplained < 0.005:
            break
        shares[strongest] = share * unexplained
        unexplained -= shares[strongest]
        del levels[strongest]
    return dict(sorted(shares.items(), key=lambda pair: -pair[1])) | dict.fromkeys(levels, 0.0)


def _fit(levels: Sequence[object], scores: Sequence[float]) -> tuple[float, list[float]]:
    """The share of the variance that the levels' means explain, and what they leave.

    Any split explains some variance by chance, and the more so the more parts it has. This is the epsilon
    squared of a one-way analysis of variance, which takes that chance share off.
    """
    parts = defaultdict(list)
    for level, score in zip(levels, scores, strict=True):
        parts[level].append(score)
    means = {level: statistics.fmean(part) for level, part in parts.items()}
    residuals = [score - means[level] for level, score in zip(levels, scores, strict=True)]
    total, freedom = statistics.variance(scores), len(scores) - len(parts)
    if not total or not freedom:
        return 0.0, residuals
    return 1 - sum(residual**2 for residual in residuals) / freedom / total, residuals


def _levels(values: Sequence[str | None]) -> Sequence[object]:
    """The values themselves, or for numbers that seldom repeat, equally full ranges of them."""
    amounts = [amount for value in values if (amount := number(value)) is not None]
    if len(amounts) < len(values) or 2 * len(set(amounts)) <= len(values):
        return values
    ranges = min(max(len(values) // 4, 2), 10)
    rank = {amount: place for place, amount in enumerate(sorted(amounts))}
    return [rank[amount] * ranges // len(values) for amount in amounts]
