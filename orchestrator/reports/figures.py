"""The numbers behind the figures of a comparison's page. `templates/page.html.jinja` draws them."""

import bisect
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from orchestrator.reports import wording
from orchestrator.reports.charts import Axis, Chart, Point
from orchestrator.reports.comparison import Comparison, SeedGroup
from orchestrator.reports.importance import FEWEST_RUNS, importances
from orchestrator.reports.summary import TOTAL_TIME, Summary, number
from orchestrator.runtime.clock import PHASES
from orchestrator.store.tracking.store import MetricPoint, RunInfo, Store
from orchestrator.terminal import duration

MOST_CURVES = 60
MOST_POINTS = 250
MOST_DOTS = 1000
MOST_BARS = 12
MOST_SETTINGS = 12
CURVE_SIZE = (380, 240)
SETTING_SIZE = (290, 220)
# Chosen to stay apart under the common kinds of colour blindness. Runs further down the ranking are grey.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255")
GREY = "#b4bcc6"
PHASE_COLOURS = dict(
    zip(PHASES, ("#9aa5b1", "#cc79a7", "#d55e00", "#0072b2", "#009e73", "#e69f00", "#d9dee4"), strict=True)
)

RankedRun = tuple[int, Summary]  # a run, after its group's place in the ranking
Scatter = tuple[Chart, list[tuple[int, Summary, Point]]]


class Curve(NamedTuple):
    rank: int
    name: str
    points: list[Point]
    resumes: list[Point]


class Bar(NamedTuple):
    label: str
    parts: list[tuple[str, float, str]]  # each a colour, a share of the full width and a hint
    value: str
    rank: int | None = None


class SettingFigures(NamedTuple):
    scatters: list[Scatter]
    importance: list[Bar]


def colour(rank: int) -> str:
    if rank < len(COLOURS):
        return COLOURS[rank]
    return GREY


def ranked_runs(comparison: Comparison) -> list[RankedRun]:
    return [(rank, member) for rank, group in enumerate(comparison.groups) for member in group.members]


def curves(store: Store, comparison: Comparison) -> list[list[tuple[Chart, list[Curve]]]]:
    """Return a row of charts by step and a row by time, with a chart for each metric that was logged."""
    drawn = ranked_runs(comparison)[:MOST_CURVES]
    runs = [summary.run for _, summary in drawn]
    keys = dict.fromkeys(["train/loss", "val/loss", *comparison.metrics])
    histories = {key: store.curves(runs, key) for key in keys}
    rows = []
    for clocks in (None, _clocks(store, runs)):
        charts = [_curve_chart(key, drawn, histories[key], clocks) for key in keys]
        rows.append([chart for chart in charts if chart])
    return [row for row in rows if row]


def _clocks(store: Store, runs: Sequence[RunInfo]) -> dict[str, list[MetricPoint]]:
    """Return each run's seconds by step, less start-up: only a sweep's first trials wait for imports."""
    clocks = store.curves(runs, TOTAL_TIME)
    startups = store.curves(runs, "time/startup_s")
    for run_id in clocks.keys() & startups.keys():
        origin = min(startups[run_id][0].value, clocks[run_id][0].value)
        clocks[run_id] = [point._replace(value=point.value - origin) for point in clocks[run_id]]
    return clocks


def _curve_chart(
    key: str,
    drawn: Sequence[RankedRun],
    histories: Mapping[str, list[MetricPoint]],
    clocks: Mapping[str, list[MetricPoint]] | None,
) -> tuple[Chart, list[Curve]] | None:
    """Return one metric's chart by step, or by time if there are `clocks`."""
    lines = []
    for rank, summary in drawn:
        history = [point for point in histories.get(summary.run.id, []) if number(point.value) is not None]
        if not history:
            continue
        steps = [point.step for point in history]
        values = [point.value for point in history]
        xs: Sequence[float] = steps
        if clocks is not None:
            xs = _times(summary, history, clocks.get(summary.run.id, []))
        resumes = [
            (_interpolate(step, steps, xs), _interpolate(step, steps, values)) for step in summary.resumed_at
        ]
        points = _downsampled(list(zip(xs, values, strict=True)))
        lines.append(Curve(rank, summary.run.name, points, resumes))
    if not lines:
        return None
    points = [point for line in lines for point in line.points + line.resumes]
    x_title = "step" if clocks is None else "seconds after start-up"
    x_axis = Axis.around(x_title, [0, *(x for x, _ in points)])
    y_axis = Axis.around(key, (y for _, y in points), logarithmic=_is_a_loss(key))
    return Chart(x_axis, y_axis, *CURVE_SIZE), lines


def _times(summary: Summary, history: Sequence[MetricPoint], clock: Sequence[MetricPoint]) -> Sequence[float]:
    if len(clock) < 2:
        return [point.time - summary.run.start_time for point in history]
    steps = [point.step for point in clock]
    seconds = [point.value for point in clock]
    return [_interpolate(point.step, steps, seconds) for point in history]


def _interpolate(step: int, steps: Sequence[int], values: Sequence[float]) -> float:
    """Interpolate linearly between the steps. Beyond either end, return the value at that end."""
    after = bisect.bisect_left(steps, step)
    if after in (0, len(steps)):
        return values[min(after, len(steps) - 1)]
    fraction = (step - steps[after - 1]) / (steps[after] - steps[after - 1])
    return values[after - 1] + fraction * (values[after] - values[after - 1])


def _downsampled(points: list[Point]) -> list[Point]:
    """Keep the ends, and the lowest and highest point of each window, so that a spike still shows."""
    if len(points) <= MOST_POINTS:
        return points
    length = math.ceil(2 * len(points) / MOST_POINTS)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), length):
        window = points[start : start + length]
        kept.add(min(window, key=lambda point: point[1]))
        kept.add(max(window, key=lambda point: point[1]))
    return sorted(kept)


def setting_figures(comparison: Comparison) -> SettingFigures:
    """Plot the score against each setting that differs, with their importance if there are enough runs."""
    scored = [
        (rank, summary, summary.best)
        for rank, summary in ranked_runs(comparison)
        if summary.best is not None and summary.state in ("finished", "pruned")
    ]
    if not comparison.is_ranked or len(scored) < 2 or not comparison.keys:
        return SettingFigures([], [])
    scores = [score for _, _, score in scored]
    chosen = [comparison.settings(summary) for _, summary, _ in scored]
    values = {key: [one[key] for one in chosen] for key in comparison.keys}
    shares = importances(values, scores)
    keys = list(shares)[:MOST_SETTINGS]
    (metric,) = comparison.metrics
    y_axis = Axis.around(f"best {metric}", scores, logarithmic=_is_a_loss(metric))
    scatters = [_setting_chart(key, values[key], scored, y_axis) for key in keys]
    if len(scored) < FEWEST_RUNS:
        return SettingFigures(scatters, [])
    bars = [
        Bar(comparison.labels[key], [(COLOURS[0], shares[key], "")], f"{shares[key]:.0%}") for key in keys
    ]
    return SettingFigures(scatters, bars)


def _setting_chart(
    key: str, values: Sequence[str | None], scored: Sequence[tuple[int, Summary, float]], y_axis: Axis
) -> Scatter:
    xs = [amount for amount in map(number, values) if amount is not None]
    if len(xs) == len(values) and len(set(xs)) > 6:
        x_axis = Axis.around(key, xs, logarithmic=max(xs) > 30 * min(xs))
    else:
        levels = sorted(set(values), key=_numbers_first)
        x_axis = Axis.of_names(key, [wording.setting(key, level) for level in levels], room=30)
        position = {level: index for index, level in enumerate(levels)}
        # Jitter the dots, since runs often tie.
        xs = [position[value] + 0.24 * (index * 0.618 % 1 - 0.5) for index, value in enumerate(values)]
    dots = [(rank, summary, (x, score)) for (rank, summary, score), x in zip(scored, xs, strict=True)]
    return Chart(x_axis, y_axis, *SETTING_SIZE), dots[:: math.ceil(len(dots) / MOST_DOTS)]


def _numbers_first(value: str | None) -> tuple[bool, float, str]:
    return number(value) is None, number(value) or 0, value or ""


def throughput(comparison: Comparison) -> list[Bar]:
    groups = comparison.groups[:MOST_BARS]
    rates = [group.mean("examples_per_s") or 0.0 for group in groups]
    if not any(rates):
        return []
    bars = []
    for rank, rate in enumerate(rates):
        parts = [(colour(rank), rate / max(rates), "")]
        bars.append(Bar(_label(comparison, groups[rank]), parts, wording.rate(rate or None), rank))
    return bars


def time_spent(comparison: Comparison) -> list[Bar]:
    groups = comparison.groups[:MOST_BARS]
    times = [{phase: _mean_metric(group, f"time/{phase}_s") for phase in PHASES} for group in groups]
    longest = max(sum(seconds.values()) for seconds in times)
    if not longest:
        return []
    bars = []
    for rank, seconds in enumerate(times):
        parts = [
            (PHASE_COLOURS[name], spent / longest, f"{name}: {duration(spent)}")
            for name, spent in seconds.items()
        ]
        bars.append(Bar(_label(comparison, groups[rank]), parts, duration(sum(seconds.values())), rank))
    return bars


def _label(comparison: Comparison, group: SeedGroup) -> str:
    if len(group.members) == 1 and group.members[0].kind != "trial":
        return group.name
    keys = [key for key in comparison.keys if key != "seed"] or comparison.keys
    chosen = (f"{comparison.labels[key]}={wording.setting(key, group.settings[key])}" for key in keys)
    return " ".join(chosen) or group.name


def _mean_metric(group: SeedGroup, key: str) -> float:
    return statistics.fmean(number(member.run.metrics.get(key)) or 0.0 for member in group.members)


def _is_a_loss(key: str) -> bool:
    return key.endswith(("loss", "perplexity", "rmse"))
