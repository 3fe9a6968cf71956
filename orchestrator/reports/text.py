"""The text that `runs` and `compare` print."""

from collections.abc import Sequence

from orchestrator.reports import wording
from orchestrator.reports.comparison import MEASURES, Comparison, SeedGroup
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
    if summary.kind == "sweep" and "sweep" not in summary.run.name:
        return f"{summary.run.name} (sweep)"
    return summary.run.name


def comparison_text(comparison: Comparison, width: int, limit: int | None) -> str:
    groups = comparison.groups[:limit]
    table = text_table(_fitting_columns(comparison, groups, width), width)
    lines = [*fold(caption(comparison), width), "", table]
    left_out = len(comparison.groups) - len(groups)
    if left_out:
        lines.append(f"... and {left_out:,} more. --limit 0 shows all.")
    best = comparison.best
    if best and len(comparison.runs) > 1:
        verdict = f"Best run: {best.run.name} ({best.run.id[:8]}), {wording.score(best.best)}"
        lines += ["", *fold(verdict + ties(comparison), width)]
    return "\n".join(lines)


def ties(comparison: Comparison) -> str:
    """Return the words that follow the best score if other runs have it too."""
    best = comparison.runs[0]
    others = sum(run.best == best.best and run.state == best.state for run in comparison.runs[1:])
    if not others:
        return ""
    return f", tied with {count(others, 'other')}"


def caption(comparison: Comparison) -> str:
    """Describe what all the runs share, which therefore needs no column."""
    runs = comparison.runs
    sentences = [count(len(runs), "run")]
    if len(comparison.devices) == 1:
        sentences[0] += f" on {comparison.devices[0]}"
    if len(comparison.metrics) == 1:
        maximize = next(run.maximize for run in runs if run.metric)
        direction = "higher" if maximize else "lower"
        sentences.append(f"Scores are {comparison.metrics[0]}; {direction} is better")
    if seeds := _shared_seeds(comparison):
        sentences.append(f"Each row is the mean ± standard deviation of {seeds}")
    elif len(comparison.groups) < len(runs):
        sentences.append("Seeds are grouped as mean ± standard deviation")
    if not comparison.keys and len(runs) > 1:
        sentences.append("No setting differs")
    return printable(". ".join(sentences)) + "."


def _shared_seeds(comparison: Comparison) -> str | None:
    """Name the seeds if every row has the same ones. The rows then need neither a name nor a seed."""
    if len(comparison.groups) < 2 or len(comparison.keys) < 2:
        return None
    if any(len(group.members) == 1 for group in comparison.groups):
        return None
    seeds = {group.settings["seed"] for group in comparison.groups}
    if len(seeds) > 1:
        return None
    words = wording.setting("seed", seeds.pop())
    if words.endswith("seeds"):
        return words
    return f"seeds {words}"


def differences(comparison: Comparison, groups: Sequence[SeedGroup]) -> list[TableColumn]:
    """Return the columns that tell rows apart: the name, and each setting, device or metric that differs."""
    columns = []
    labels = dict(comparison.labels)
    if _shared_seeds(comparison):
        labels.pop("seed", None)
    else:
        columns.append(TableColumn(_RUN, [_name_and_state(group) for group in groups]))
    for key, label in labels.items():
        columns.append(TableColumn(label, [wording.setting(key, group.settings[key]) for group in groups]))
    if len(comparison.devices) > 1:
        columns.append(TableColumn("device", [group.device for group in groups]))
    if len(comparison.metrics) > 1:
        columns.append(TableColumn("metric", [group.members[0].metric or "" for group in groups]))
    return columns


def _name_and_state(group: SeedGroup) -> str:
    state = group.members[0].state
    if state == "finished":
        return group.name
    return f"{group.name} {state}"


def measures(groups: Sequence[SeedGroup]) -> list[TableColumn]:
    columns = [
        TableColumn(_HEADINGS.get(name, name), [_measure(group, name) for group in groups], numeric=True)
        for name in MEASURES
    ]
    return [column for column in columns if any(column.cells)]


def _measure(group: SeedGroup, name: str) -> str:
    spread = group.spread(name)
    if spread is None:
        return ""
    if name == "seconds":
        return duration(spread.mean)
    if name == "examples_per_s":
        return wording.rate(spread.mean)
    return wording.score(spread.mean, spread.deviation)


def _fitting_columns(comparison: Comparison, groups: Sequence[SeedGroup], width: int) -> list[TableColumn]:
    """Choose the fullest layout that fits the width."""
    differing = differences(comparison, groups)
    all_measures = measures(groups)
    main_measures = [column for column in all_measures if column.heading != "test"]
    for columns in (differing + all_measures, differing + main_measures):
        if natural_width(columns) <= width:
            return columns
    if len(groups) <= (width - 20) // 17:
        # Few runs with many differences read best side by side.
        return _transposed(differing + all_measures)
    summaries = [_row_in_words(differing, row) for row in range(len(groups))]
    return [TableColumn(_RUN, summaries, folds=True), *main_measures]


def _transposed(columns: Sequence[TableColumn]) -> list[TableColumn]:
    rows = zip(*([column.heading, *column.cells] for column in columns), strict=True)
    return [TableColumn(heading, cells, folds=True) for heading, *cells in rows]


def _row_in_words(columns: Sequence[TableColumn], row: int) -> str:
    words = []
    for column in columns:
        cell = column.cells[row]
        if column.heading == _RUN:
            words.append(cell)
        elif cell != "-":
            words.append(f"{column.heading}={cell}")
    return " ".join(words)
