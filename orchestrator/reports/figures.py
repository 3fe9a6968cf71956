"""The figures of a comparison's page. Each function gives a note and the figures of one section."""

import bisect
import math
import statistics
from collections.abc import Mapping, Sequence

from orchestrator.diagnostics.clock import PHASES
from orchestrator.reports import wording
from orchestrator.reports.charts import Axis, Chart, Point, tooltip
from orchestrator.reports.comparison import Comparison, Group
from orchestrator.reports.importance import FEWEST_RUNS, importances
from orchestrator.reports.markup import Content, Markup, tag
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

Section = tuple[str, list[Content]]
Placed = tuple[int, Summary]  # a run, and its group's place in the ranking


def colour(place: int) -> str:
    return COLOURS[place] if place < len(COLOURS) else GREY


def group_class(place: int) -> str:
    return f"g{place}"


def swatch(fill: str) -> Markup:
    return tag("span", class_="swatch", style=f"background:{fill}")


def hover_rules() -> str:
    """Pointing at a run's row or mark fades the other runs' marks, in every figure."""
    chosen = (f"body:has(.g{place}:hover) .mark:not(.g{place})" for place in range(MOST_CURVES))
    return ",".join(chosen) + "{opacity:.12}"


def curves(store: Store, comparison: Comparison) -> Section:
    placed = _placed(comparison)[:MOST_CURVES]
    runs = [summary.run for _, summary in placed]
    clocks = _clocks(store, runs)
    by_step, by_time = [], []
    for key in dict.fromkeys(["train/loss", "val/loss", *comparison.metrics]):
        if histories := store.curves(runs, key):
            by_step.append(_curve_chart(key, placed, histories, None))
            by_time.append(_curve_chart(key, placed, histories, clocks))
    notes = ["Point at a row or a curve to single it out."]
    if any(summary.resumed_at for _, summary in placed):
        notes.append("A ring marks where a run was resumed; time leaves out the pause.")
    if len(placed) < len(comparison.runs):
        notes.append(f"The best {len(placed)} runs are drawn.")
    rows: list[Content] = [tag("div", row, class_="figures") for row in (by_step, by_time) if any(row)]
    return " ".join(notes), rows


def _clocks(store: Store, runs: Sequence[RunInfo]) -> dict[str, list[MetricPoint]]:
    """Each run's seconds by step, after start-up: of a sweep's trials, only the first wait for imports."""
    clocks, startups = (store.curves(runs, key) for key in (TOTAL_TIME, "time/startup_s"))
    for run_id in clocks.keys() & startups.keys():
        origin = min(startups[run_id][0].value, clocks[run_id][0].value)
        clocks[run_id] = [point._replace(value=point.value - origin) for point in clocks[run_id]]
    return clocks


def _curve_chart(
    key: str,
    placed: Sequence[Placed],
    histories: Mapping[str, list[MetricPoint]],
    clocks: Mapping[str, list[MetricPoint]] | None,
) -> Content:
    """By step, or by time when there are `clocks`."""
    lines: list[tuple[Placed, list[Point], list[Point]]] = []
    for place, summary in placed:
        history = [point for point in histories.get(summary.run.id, []) if number(point.value) is not None]
        if not history:
            continue
        steps, values = [point.step for point in history], [point.value for point in history]
        xs = steps if clocks is None else _times(summary, history, clocks.get(summary.run.id, []))
        resumes = [(_at(step, steps, xs), _at(step, steps, values)) for step in summary.resumed_at]
        lines.append(((place, summary), _thinned(list(zip(xs, values, strict=True))), resumes))
    if not lines:
        return ""
    points = [point for _, line, resumes in lines for point in line + resumes]
    x_axis = Axis.around("step" if clocks is None else "seconds after start-up", [0, *(x for x, _ in points)])
    chart = Chart(x_axis, Axis.around(key, (y for _, y in points), logarithmic=_is_a_loss(key)), *CURVE_SIZE)
    marks = []
    for (place, summary), line, resumes in reversed(lines):
        ink = colour(place)
        shape = chart.line(line, stroke=ink) if len(line) > 1 else chart.dot(line[0], r=3, fill=ink)
        rings = [
            chart.dot(point, tooltip("resumed"), r=4.5, stroke=ink, class_="resume") for point in resumes
        ]
        marks.append(tag("g", tooltip(summary.run.name), shape, rings, class_=f"mark {group_class(place)}"))
    return chart.draw(marks)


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


def settings(comparison: Comparison) -> Section:
    scored = [
        (place, summary, summary.best)
        for place, summary in _placed(comparison)
        if summary.best is not None and summary.state in ("finished", "pruned")
    ]
    if len(comparison.metrics) != 1 or len(scored) < 2 or not comparison.keys:
        return "", []
    scores = [score for _, _, score in scored]
    chosen = [comparison.settings(summary) for _, summary, _ in scored]
    values = {key: [one[key] for one in chosen] for key in comparison.keys}
    shares = importances(values, scores)
    keys = list(shares)[:MOST_SETTINGS]
    (metric,) = comparison.metrics
    y_axis = Axis.around(f"best {metric}", scores, logarithmic=_is_a_loss(metric))
    charts: list[Content] = [_setting_chart(key, values[key], scored, y_axis) for key in keys]
    notes = ["Each dot is a run."]
    if any(summary.state == "pruned" for _, summary, _ in scored):
        notes.append("A hollow one was pruned, and had fewer steps.")
    if len(scored) >= FEWEST_RUNS:
        bars = [
            _bar(comparison.labels[key], [(COLOURS[0], shares[key], "")], f"{shares[key]:.0%}")
            for key in keys
        ]
        charts.insert(0, _bar_figure("Parameter importance", bars))
        notes.append("Importance is the share of the scores' variance that a setting explains.")
    return " ".join(notes), charts


def _setting_chart(
    key: str, values: Sequence[str | None], scored: Sequence[tuple[int, Summary, float]], y_axis: Axis
) -> Content:
    xs = [amount for value in values if (amount := number(value)) is not None]
    if len(xs) == len(values) and len(set(xs)) > 6:
        x_axis = Axis.around(key, xs, logarithmic=max(xs) > 30 * min(xs))
    else:
        levels = sorted(set(values), key=_numbers_first)
        x_axis = Axis.of_names(key, [wording.setting(key, level) for level in levels], room=30)
        position = {level: index for index, level in enumerate(levels)}
        # Nudged apart, since runs often tie.
        xs = [position[value] + 0.24 * (index * 0.618 % 1 - 0.5) for index, value in enumerate(values)]
    chart = Chart(x_axis, y_axis, *SETTING_SIZE)
    dots = []
    for index in reversed(range(0, len(scored), math.ceil(len(scored) / MOST_DOTS))):
        place, summary, score = scored[index]
        hint = tooltip(f"{summary.run.name}: {wording.score(score)}")
        fill = "white" if summary.state == "pruned" else colour(place)
        classes = f"mark {group_class(place)}"
        dots.append(chart.dot((xs[index], score), hint, r=4, fill=fill, stroke=colour(place), class_=classes))
    return chart.draw(dots)


def _numbers_first(value: str | None) -> tuple[bool, float, str]:
    return number(value) is None, number(value) or 0, value or ""


def speed(comparison: Comparison) -> Section:
    groups = comparison.groups[:MOST_BARS]
    labels = [_label(comparison, group) for group in groups]
    contents: list[Content] = []
    rates = [group.mean("examples_per_s") or 0.0 for group in groups]
    if any(rates):
        bars = [
            _bar(labels[place], [(colour(place), rate / max(rates), "")], wording.rate(rate or None), place)
            for place, rate in enumerate(rates)
        ]
        contents.append(_bar_figure("Throughput, in examples per second", bars, class_="wide"))
    times = [{phase: _mean_metric(group, f"time/{phase}_s") for phase in PHASES} for group in groups]
    if longest := max(sum(seconds.values()) for seconds in times):
        bars = []
        for place, seconds in enumerate(times):
            parts = [
                (PHASE_COLOURS[name], spent / longest, f"{name}: {duration(spent)}")
                for name, spent in seconds.items()
            ]
            bars.append(_bar(labels[place], parts, duration(sum(seconds.values())), place))
        phases = [tag("span", swatch(fill), name) for name, fill in PHASE_COLOURS.items()]
        legend = tag("p", phases, class_="legend")
        contents.append(_bar_figure("Where the time went", bars, legend, class_="wide"))
    return f"The best {len(groups)} rows." if len(groups) < len(comparison.groups) else "", contents


def _bar_figure(caption: str, bars: Content, legend: Content = "", class_: str | None = None) -> Content:
    return tag("figure", tag("figcaption", caption), tag("div", bars, class_="bars"), legend, class_=class_)


def _bar(
    label: str, parts: Sequence[tuple[str, float, str]], value: str, place: int | None = None
) -> Content:
    """Each part is a colour, a share of the full width and a hint."""
    pieces = [
        tag("i", style=f"background:{fill};width:{share:.2%}", title=hint or None)
        for fill, share, hint in parts
    ]
    cells = [
        tag("span", label, title=label),
        tag("span", pieces, class_="track"),
        tag("span", value, class_="number"),
    ]
    return tag("div", cells, class_="bar" if place is None else f"bar mark {group_class(place)}")


def _label(comparison: Comparison, group: Group) -> str:
    if len(group.members) == 1 and group.members[0].kind != "trial":
        return group.name
    keys = [key for key in comparison.keys if key != "seed"] or comparison.keys
    chosen = (f"{comparison.labels[key]}={wording.setting(key, group.settings[key])}" for key in keys)
    return " ".join(chosen) or group.name


def _placed(comparison: Comparison) -> list[Placed]:
    return [(place, member) for place, group in enumerate(comparison.groups) for member in group.members]


def _mean_metric(group: Group, key: str) -> float:
    return statistics.fmean(number(member.run.metrics.get(key)) or 0.0 for member in group.members)


def _is_a_loss(key: str) -> bool:
    return key.endswith(("loss", "perplexity", "rmse"))
