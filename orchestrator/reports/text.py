"""The text that `runs` and `compare` print."""

from collections.abc import Sequence

from orchestrator.reports import wording
from orchestrator.reports.comparison import MEASURES, Comparison, Group
from orchestrator.reports.summary import Summary
from orchestrator.reports.tables import TableColumn, fold, natural_width, printable, text_table
from orchestrator.terminal import count, duration

_RUN = "run"
_HEADINGS = {"examples_per_s": "examples/s", "seconds": "time"}


def runs_text(summaries: Sequence[Summary], width: int) -> str:
    columns = [
        TableColumn("id", [one.run.id[:8] for one in summaries]),
        TableColumn("name", [_name(one) for one in summaries], folds=True),
        TableColumn("status", [one.state for one in summaries]),
        TableColumn("score", [wording.score(one.best) for one in summaries], numeric=True),
        TableColumn("metric", [(one.metric or "").removeprefix("val/") for one in summaries], folds=True),
        TableColumn("examples/s", [wording.rate(one.examples_per_s) for one in summaries], numeric=True),
        TableColumn("age", [duration(one.age_s) for one in summaries], numeric=True),
    ]
    return text_table(columns, width)


def _name(summary: Summary) -> str:
    is_unmarked_sweep = summary.kind == "sweep" and "sweep" not in summary.run.name
    return summary.run.name + (" (sweep)" if is_unmarked_sweep else "")


def comparison_text(comparison: Comparison, width: int, limit: int | None) -> str:
    groups = comparison.groups[:limit]
    lines = [*fold(caption(comparison), width), "", text_table(_columns(comparison, groups, width), width)]
    if len(groups) < len(comparison.groups):
        lines.append(f"... and {len(comparison.groups) - len(groups):,} more. --limit 0 shows all.")
    if (best := comparison.best) and len(comparison.runs) > 1:
        verdict = f"Best run: {best.run.name} ({best.run.id[:8]}), {wording.score(best.best)}"
        verdict += ties(comparison)
        lines += ["", *fold(verdict, width)]
    return "\n".join(lines)


def ties(comparison: Comparison) -> str:
    best = comparison.runs[0]
    others = sum(run.best == best.best and run.state == best.state for run in comparison.runs[1:])
    return f", tied with {count(others, 'other')}" if others else ""


def caption(comparison: Comparison) -> str:
    """What all the runs share, and so needs no column."""
    runs = comparison.runs
    sentences = [count(len(runs), "run")]
    devices = {group.device for group in comparison.groups} - {""}
    if len(devices) == 1:
        sentences[0] += f" on {devices.pop()}"
    if len(comparison.metrics) == 1:
        maximize = next(run.maximize for run in runs if run.metric)
        sentences.append(f"Scores are {comparison.metrics[0]}; {'higher' if maximize else 'lower'} is better")
    if seeds := _shared_seeds(comparison):
        sentences.append(f"Each row is the mean ± standard deviation of {seeds}")
    elif len(comparison.groups) < len(runs):
        sentences.append("Seeds are grouped as mean ± standard deviation")
    if not comparison.keys and len(runs) > 1:
        sentences.append("No setting differs")
    return printable(". ".join(sentences)) + "."


def _shared_seeds(comparison: Comparison) -> str | None:
    """The seeds in words, if every row has the same ones. The rows then need neither a name nor a seed."""
    seeds = {group.settings.get("seed") if len(group.members) > 1 else None for group in comparison.groups}
    if len(comparison.groups) < 2 or len(seeds) > 1 or None in seeds or len(comparison.keys) < 2:
        return None
    words = wording.setting("seed", seeds.pop())
    return words if words.endswith("seeds") else f"seeds {words}"


def differences(comparison: Comparison, groups: Sequence[Group]) -> list[TableColumn]:
    """What tells the rows apart: the name, and each setting, device or metric that differs."""
    columns = {
        key: TableColumn(label, [wording.setting(key, group.settings[key]) for group in groups])
        for key, label in comparison.labels.items()
    }
    if len({group.device for group in comparison.groups} - {""}) > 1:
        columns["/device"] = TableColumn("device", [group.device for group in groups])
    if len(comparison.metrics) > 1:
        columns["/metric"] = TableColumn("metric", [group.members[0].metric or "" for group in groups])
    if _shared_seeds(comparison):
        return [column for key, column in columns.items() if key != "seed"]
    return [TableColumn(_RUN, [_name_and_state(group) for group in groups]), *columns.values()]


def _name_and_state(group: Group) -> str:
    state = group.members[0].state
    return group.name if state == "finished" else f"{group.name} {state}"


def measures(groups: Sequence[Group]) -> list[TableColumn]:
    columns = [
        TableColumn(_HEADINGS.get(name, name), [_measure(group, name) for group in groups], numeric=True)
        for name in MEASURES
    ]
    return [column for column in columns if any(column.cells)]


def _measure(group: Group, name: str) -> str:
    spread = group.spread(name)
    if spread is None:
        return ""
    if name == "seconds":
        return duration(spread.mean)
    return wording.rate(spread.mean) if name == "examples_per_s" else wording.score(*spread)


def _columns(comparison: Comparison, groups: Sequence[Group], width: int) -> list[TableColumn]:
    """The fullest layout that fits."""
    apart, all_measures = differences(comparison, groups), measures(groups)
    needed = [column for column in all_measures if column.heading != "test"]
    for columns in ([*apart, *all_measures], [*apart, *needed]):
        if natural_width(columns) <= width:
            return columns
    if len(groups) <= (width - 20) // 17:
        # Few runs with many differences read best side by side.
        rows = [*apart, *all_measures]
        by_run = zip(*(column.cells for column in rows), strict=True)
        headings = [column.heading for column in rows]
        return [TableColumn(cells[0], cells[1:], folds=True) for cells in (headings, *by_run)]
    named = [
        [cell if column.heading == _RUN else f"{column.heading}={cell}" for cell in column.cells]
        for column in apart
    ]
    together = [" ".join(cell for cell in row if not cell.endswith("=-")) for row in zip(*named, strict=True)]
    return [TableColumn(_RUN, together, folds=True), *needed]
