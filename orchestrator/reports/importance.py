"""How much each setting matters to the score.

Optuna's evaluators share out all of the variance, noise included: on 16 random scores they gave one unrelated
setting 65 to 94%, where this gives 0%. Importing them also takes 2 s.
"""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from orchestrator.reports.summary import number

FEWEST_RUNS = 4
_SMALLEST_SHARE = 0.005


class _Effect(NamedTuple):
    share: float
    residuals: list[float]


def importances(settings: Mapping[str, Sequence[str | None]], scores: Sequence[float]) -> dict[str, float]:
    """Return the share of the scores' variance that each setting explains, largest first.

    The strongest setting's effect is taken out before the next is judged, so that it neither hides a
    weaker one nor counts twice. Interactions and noise make up the rest.
    """
    levels = {key: _levels(values) for key, values in settings.items()}
    shares = dict.fromkeys(settings, 0.0)
    unexplained = 1.0
    residuals = list(scores)
    while levels:
        effects = {key: _effect(levels[key], residuals) for key in levels}
        strongest = max(effects, key=lambda key: effects[key].share)
        share = effects[strongest].share * unexplained
        if share < _SMALLEST_SHARE:
            break
        shares[strongest] = share
        unexplained -= share
        residuals = effects[strongest].residuals
        del levels[strongest]
    return dict(sorted(shares.items(), key=lambda pair: -pair[1]))


def _effect(levels: Sequence[object], scores: Sequence[float]) -> _Effect:
    """Return the share of the variance that the levels' means explain, and what they leave.

    Any split explains some variance by chance, and the more so the more parts it has. This is the epsilon
    squared of a one-way analysis of variance, which takes that chance share off.
    """
    scores_by_level = defaultdict(list)
    for level, score in zip(levels, scores, strict=True):
        scores_by_level[level].append(score)
    means = {level: statistics.fmean(values) for level, values in scores_by_level.items()}
    residuals = [score - means[level] for level, score in zip(levels, scores, strict=True)]
    variance = statistics.variance(scores)
    degrees_of_freedom = len(scores) - len(means)
    if not variance or not degrees_of_freedom:
        return _Effect(0.0, residuals)
    residual_variance = sum(residual**2 for residual in residuals) / degrees_of_freedom
    return _Effect(1 - residual_variance / variance, residuals)


def _levels(values: Sequence[str | None]) -> Sequence[object]:
    """Return the values as they are, or their quantile bins if they are numbers that seldom repeat."""
    amounts = [amount for amount in map(number, values) if amount is not None]
    if len(amounts) < len(values) or 2 * len(set(amounts)) <= len(values):
        return values
    bins = min(max(len(values) // 4, 2), 10)
    rank = {amount: place for place, amount in enumerate(sorted(amounts))}
    return [rank[amount] * bins // len(values) for amount in amounts]
