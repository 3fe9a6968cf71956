"""Who took whose checkpoint in a population, and the values that each member trained under."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from orchestrator.reports.charts import Axis, Chart, Point
from orchestrator.reports.comparison import Comparison
from orchestrator.reports.figures import CURVE_SIZE, ranked_runs
from orchestrator.reports.summary import Summary, number
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.store import Store

_LANE_PIXELS = 14
_MOST_NAMED_LANES = 40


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
    """Return the family tree, then each varied value by step, if one of the runs descends from another."""
    ids = {summary.run.id for summary in comparison.runs}
    if not any(summary.run.tags.get(tags.DESCENDS_FROM) in ids for summary in comparison.runs):
        return []
    spans = _spans(store, comparison)
    order = list(_in_family_order(spans))
    steps = Axis.around("step", [0, *(span.end for span in order)])
    best = None
    if comparison.best:
        best = spans[comparison.best.run.id]

    def figure(axis: Axis, levels: Mapping[str, float], height: int = 0) -> Lineage:
        chart = Chart(steps, axis, CURVE_SIZE[0], max(height, CURVE_SIZE[1]))
        branches = [Branch(span, _branch(span, levels)) for span in order]
        return Lineage(chart, branches, _ancestry(best, spans, levels))

    lanes = {span.summary.run.id: float(-place) for place, span in enumerate(order)}
    names = [(lanes[span.summary.run.id], span.summary.run.tags.get(tags.TRIAL, "")) for span in order]
    ticks = names[:: math.ceil(len(names) / _MOST_NAMED_LANES)]
    figures = [figure(Axis("trial", 0.3 - len(order), 0.7, ticks), lanes, _LANE_PIXELS * len(ticks) + 52)]
    for key in comparison.keys:
        found = {run_id: number(span.summary.params.get(key)) for run_id, span in spans.items()}
        values = {run_id: value for run_id, value in found.items() if value is not None}
        if len(values) == len(spans):
            figures.append(figure(Axis.around(key, values.values(), logarithmic=True), values))
    return figures


def _spans(store: Store, comparison: Comparison) -> dict[str, Span]:
    unfinished = [summary.run for summary in comparison.runs if tags.STEPS not in summary.run.tags]
    curves = {}
    if comparison.metrics:
        curves = store.curves(unfinished, comparison.metrics[0])
    spans = {}
    for rank, summary in ranked_runs(comparison):
        run = summary.run
        start = int(run.tags.get(tags.DESCENDS_AT, 0))
        reached = max([start, *(point.step for point in curves.get(run.id, []))])
        end = int(run.tags.get(tags.STEPS) or run.tags.get(tags.DIVERGED) or reached)
        spans[run.id] = Span(rank, summary, run.tags.get(tags.DESCENDS_FROM), start, end)
    return spans


def _in_family_order(spans: Mapping[str, Span]) -> Iterator[Span]:
    """Yield each run before its children, and of those the latest first, so that no lines cross."""
    roots = []
    children = defaultdict(list)
    for span in spans.values():
        if span.source in spans:
            children[span.source].append(span)
        else:
            roots.append(span)

    def family(members: Sequence[Span]) -> Iterator[Span]:
        for span in sorted(members, key=lambda span: (-span.start, span.rank)):
            yield span
            yield from family(children[span.summary.run.id])

    return family(roots)


def _branch(span: Span, levels: Mapping[str, float]) -> list[Point]:
    level = levels[span.summary.run.id]
    return [(span.start, levels.get(span.source or "", level)), (span.start, level), (span.end, level)]


def _ancestry(span: Span | None, spans: Mapping[str, Span], levels: Mapping[str, float]) -> list[Point]:
    """Return the line from a run's first ancestor to its own end."""
    if span is None:
        return []
    points: list[Point] = []
    end = span.end
    while span:
        level = levels[span.summary.run.id]
        points += [(end, level), (span.start, level)]
        end = span.start
        span = spans.get(span.source or "")
    return points[::-1]
