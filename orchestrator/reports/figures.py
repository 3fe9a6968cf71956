"""The numbers behind the figures of a comparison's page. `templates/page.html.jinja` draws them."""

import bisect
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from orchestrator.diagnostics.clock import PHASES
from orchestrator.reports import wording
from orchestrator.reports.charts import Axis, Chart, Point
from orchestrator.reports.comparison import Comparison, Group
from orchestrator.reports.importance import FEWEST_RUNS, importances
from orchestrator.reports.summary import TOTAL_TIME, Summary, number
from orchestrator.terminal import duration
from orchestrator.tracking.store import MetricPoint, RunInfo, Store

MOST_CURVES, MOST_POINTS, MOST_DOTS, MOST_BARS, MOST_SETTINGS = 60, 250, 1000, 12, 12
CURVE_SIZE, SETTING_SIZE = (380, 240), (290, 220)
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


def colour(rank: int) -> str:
    return COLOURS[rank] if rank < len(COLOURS) else GREY


def ranked_runs(comparison: Comparison) -> list[RankedRun]:
    return [(rank, member) for rank, group in enumerate(comparison.groups) for member in group.members]


def curves(store: Store, comparison: Comparison) -> list[list[tuple[Chart, list[Curve]]]]:
    """A row of charts by step and a row by time, with a chart for each metric. Empty if none was logged."""
    drawn = ranked_runs(comparison)[:MOST_CURVES]
    runs = [summary.run for _, summary in drawn]
    keys = dict.fromkeys(["train/loss", "val/loss", *comparison.metrics])
    histories = {key: store.curves(runs, key) for key in keys}
    rows = [
        [chart for key in keys if (chart := _curve_chart(key, drawn, histories[key], clocks))]
        for clocks in (None, _clocks(store, runs))
    ]
    return [row for row in rows if row]


def _clocks(store: Store, runs: Sequence[RunInfo]) -> dict[str, list[MetricPoint]]:
    """Each run's seconds by step, after start-up: of a sweep's trials, only the first wait for imports."""
    clocks, startups = (store.curves(runs, key) for key in (TOTAL_TIME, "time/startup_s"))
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
    """By step, or by time when there are `clocks`."""
    lines = []
    for rank, summary in drawn:
        history = [point for point in histories.get(summary.run.id, []) if number(point.value) is not None]
        if not history:
            continue
        steps, values = [point.step for point in history], [point.value for point in history]
        xs = steps if clocks is None else _times(summary, history, clocks.get(summary.run.id, []))
        resumes = [(_at(step, steps, xs), _at(step, steps, values)) for step in summary.resumed_at]
        lines.append(Curve(rank, summary.run.name, _thinned(list(zip(xs, values, strict=True))), resumes))
    if not lines:
        return None
    points = [point for line in lines for point in line.points + line.resumes]
    x_axis = Axis.around("step" if clocks is None else "seconds after start-up", [0, *(x for x, _ in points)])
    chart = Chart(x_axis, Axis.around(key, (y for _, y in points), logarithmic=_is_a_loss(key)), *CURVE_SIZE)
    return chart, lines


def _times(summary: Summary, history: Sequence[MetricPoint], clock: Sequence[MetricPoint]) -> Sequence[float]:
    if len(clock) < 2:
        return [point.time - summary.run.start_time for point in history]
    steps, seconds = [point.step for point in clock], [point.value for point in clock]
    return [_at(point.step, steps, seconds) for point in history]


def _at(step: int, steps: Sequence[int], values: Sequence[float]) -> float:
    """Linear interpolation, level beyond the ends."""
    after = bisect.bisect_left(steps, step)
    if after in (0, len(steps)):
        return values[min(after, len(steps) - 1)]
    fraction = (step - steps[after - 1]) / (steps[after] - steps[after - 1])
    return values[after - 1] + fraction * (values[after] - values[after - 1])


def _thinned(points: list[Point]) -> list[Point]:
    """Keeps the ends, and the lowest and highest point of each stretch, so that a spike still shows."""
    if len(points) <= MOST_POINTS:
        return points
    length = math.ceil(2 * len(points) / MOST_POINTS)
    stretches = (points[start : start + length] for start in range(0, len(points), length))
    extremes = {pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)}
    return sorted({points[0], points[-1], *extremes})


def settings(comparison: Comparison) -> tuple[list[Scatter], list[Bar]]:
    """The score against each setting that differs, and the settings' importance if there are enough runs."""
    scored = [
        (rank, summary, summary.best)
        for rank, summary in ranked_runs(comparison)
        if summary.best is not None and summary.state in ("finished", "pruned")
    ]
    if not comparison.is_ranked or len(scored) < 2 or not comparison.keys:
        return [], []
    scores = [score for _, _, score in scored]
    chosen = [comparison.settings(summary) for _, summary, _ in scored]
    values = {key: [one[key] for one in chosen] for key in comparison.keys}
    shares = importances(values, scores)
    keys = list(shares)[:MOST_SETTINGS]
    (metric,) = comparison.metrics
    y_axis = Axis.around(f"best {metric}", scores, logarithmic=_is_a_loss(metric))
    scatters = [_setting_chart(key, values[key], scored, y_axis) for key in keys]
    bars = [
        Bar(comparison.labels[key], [(COLOURS[0], shares[key], "")], f"{shares[key]:.0%}") for key in keys
    ]
    return scatters, bars if len(scored) >= FEWEST_RUNS else []


def _setting_chart(
    key: str, values: Sequence[str | None], scored: Sequence[tuple[int, Summary, float]], y_axis: Axis
) -> Scatter:
    xs = [amount for value in values if (amount := number(value)) is not None]
    if len(xs) == len(values) and len(set(xs)) > 6:
        x_axis = Axis.around(key, xs, logarithmic=max(xs) > 30 * min(xs))
    else:
        levels = sorted(set(values), key=_numbers_first)
        x_axis = Axis.of_names(key, [wording.setting(key, level) for level in levels], room=30)
        position = {level: index for index, level in enumerate(levels)}
        # Nudged apart, since runs often tie.
        xs = [position[value] + 0.24 * (index * 0.618 % 1 - 0.5) for index, value in enumerate(values)]
    dots = [(rank, summary, (x, score)) for (rank, summary, score), x in zip(scored, xs, strict=True)]
    return Chart(x_axis, y_axis, *SETTING_SIZE), dots[:: math.ceil(len(dots) / MOST_DOTS)]


def _numbers_first(value: str | None) -> tuple[bool, float, str]:
    return number(value) is None, number(value) or 0, value or ""


def throughput(comparison: Comparison) -> list[Bar]:
    groups = comparison.groups[:MOST_BARS]
    rates = [group.mean("examples_per_s") or 0.0 for group in groups]
    bars = []
    for rank, rate in enumerate(rates if any(rates) else []):
        parts = [(colour(rank), rate / max(rates), "")]
        bars.append(Bar(_label(comparison, groups[rank]), parts, wording.rate(rate or None), rank))
    return bars


def time_spent(comparison: Comparison) -> list[Bar]:
    groups = comparison.groups[:MOST_BARS]
    times = [{phase: _mean_metric(group, f"time/{phase}_s") for phase in PHASES} for group in groups]
    longest = max(sum(seconds.values()) for seconds in times)
    bars = []
    for rank, seconds in enumerate(times if longest else []):
        parts = [
            (PHASE_COLOURS[name], spent / longest, f"{name}: {duration(spent)}")
            for name, spent in seconds.items()
        ]
        bars.append(Bar(_label(comparison, groups[rank]), parts, duration(sum(seconds.values())), rank))
    return bars


def _label(comparison: Comparison, group: Group) -> str:
    if len(group.members) == 1 and group.members[0].kind != "trial":
        return group.name
    keys = [key for key in comparison.keys if key != "seed"] or comparison.keys
    chosen = (f"{comparison.labels[key]}={wording.setting(key, group.settings[key])}" for key in keys)
    return " ".join(chosen) or group.name


def _mean_metric(group: Group, key: str) -> float:
    return statistics.fmean(number(member.run.metrics.get(key)) or 0.0 for member in group.members)


def _is_a_loss(key: str) -> bool:
    return key.endswith(("loss", "perplexity", "rmse"))
