"""Who took whose checkpoint in a population, and the values that each member trained under."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from orchestrator.reports.charts import Axis, Chart, Point
from orchestrator.reports.comparison import Comparison
from orchestrator.reports.figures import CURVE_SIZE, ranked_runs
from orchestrator.reports.summary import Summary, number
from orchestrator.tracking import tags
from orchestrator.tracking.store import Store

_LANE_PIXELS, _MOST_NAMED_LANES = 14, 40


class Span(NamedTuple):
    """The steps that a member trained itself."""

    rank: int
    summary: Summary
    source: str | None  # the id of the run whose checkpoint it took
    start: int
    end: int


class Branch(NamedTuple):
    span: Span
    points: list[Point]  # from its ancestor's line to its own end


class Lineage(NamedTuple):
    chart: Chart
    branches: list[Branch]
    best: list[Point]  # the line that leads to the best run


def lineage(store: Store, comparison: Comparison) -> list[Lineage]:
    """The family tree, then each varied value by step. Empty unless one of the runs descends from another."""
    ids = {summary.run.id for summary in comparison.runs}
    if not any(summary.run.tags.get(tags.DESCENDS_FROM) in ids for summary in comparison.runs):
        return []
    spans = _spans(store, comparison)
    order = list(_in_family_order(spans))
    lanes = {span.summary.run.id: float(-place) for place, span in enumerate(order)}
    names = [(lanes[span.summary.run.id], span.summary.run.tags.get(tags.TRIAL, "")) for span in order]
    shown = names[:: math.ceil(len(names) / _MOST_NAMED_LANES)]
    figures = [(Axis("trial", 0.3 - len(order), 0.7, shown), lanes, _LANE_PIXELS * len(shown) + 52)]
    for key in comparison.keys:
        found = {run_id: number(span.summary.params.get(key)) for run_id, span in spans.items()}
        values = {run_id: value for run_id, value in found.items() if value is not None}
        if len(values) == len(spans):
            figures.append((Axis.around(key, values.values(), logarithmic=True), values, 0))
    steps = Axis.around("step", [0, *(span.end for span in order)])
    best = spans[comparison.best.run.id] if comparison.best else None
    return [
        Lineage(
            Chart(steps, axis, CURVE_SIZE[0], max(height, CURVE_SIZE[1])),
            [Branch(span, _branch(span, levels)) for span in order],
            _descent(best, spans, levels),
        )
        for axis, levels, height in figures
    ]


def _spans(store: Store, comparison: Comparison) -> dict[str, Span]:
    unfinished = [summary.run for summary in comparison.runs if tags.STEPS not in summary.run.tags]
    curves = store.curves(unfinished, comparison.metrics[0]) if comparison.metrics else {}
    spans = {}
    for rank, summary in ranked_runs(comparison):
        run = summary.run
        start = int(run.tags.get(tags.DESCENDS_AT, 0))
        reached = max([start, *(point.step for point in curves.get(run.id, []))])
        end = int(run.tags.get(tags.STEPS) or run.tags.get(tags.DIVERGED) or reached)
        spans[run.id] = Span(rank, summary, run.tags.get(tags.DESCENDS_FROM), start, end)
    return spans


def _in_family_order(spans: Mapping[str, Span]) -> Iterator[Span]:
    """Each run before its heirs, and of those the latest first, so that no lines cross."""
    heirs: defaultdict[str | None, list[Span]] = defaultdict(list)
    for span in spans.values():
        heirs[span.source if span.source in spans else None].append(span)

    def family(members: Sequence[Span]) -> Iterator[Span]:
        for span in sorted(members, key=lambda span: (-span.start, span.rank)):
            yield span
            yield from family(heirs[span.summary.run.id])

    return family(heirs[None])


def _branch(span: Span, levels: Mapping[str, float]) -> list[Point]:
    level = levels[span.summary.run.id]
    return [(span.start, levels.get(span.source or "", level)), (span.start, level), (span.end, level)]


def _descent(span: Span | None, spans: Mapping[str, Span], levels: Mapping[str, float]) -> list[Point]:
    points: list[Point] = []
    while span:
        level = levels[span.summary.run.id]
        points += [(points[-1][0] if points else span.end, level), (span.start, level)]
        span = spans.get(span.source or "")
    return points[::-1]
