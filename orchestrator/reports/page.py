"""A comparison as one HTML page, with no script and nothing to fetch."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files

from orchestrator.reports import figures, text, wording
from orchestrator.reports.comparison import Comparison, compare
from orchestrator.reports.markup import Content, Markup, tag
from orchestrator.reports.pictures import NAMES as PICTURE_NAMES
from orchestrator.reports.summary import Summary
from orchestrator.reports.tables import TableColumn
from orchestrator.tracking.artifacts import fetch
from orchestrator.tracking.lookup import get_run
from orchestrator.tracking.store import Store

MOST_ROWS = 200
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def comparison_page(store: Store, run_ids: Sequence[str]) -> str:
    """The page for these runs. A sweep stands for its trials."""
    return page_of(store, compare(store, [get_run(store, run_id) for run_id in run_ids]))


def page_of(store: Store, comparison: Comparison) -> str:
    style = files(__package__).joinpath("page.css").read_text("utf-8") + figures.hover_rules()
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", comparison.title),
        tag("style", Markup(style)),
    ]
    best = comparison.best
    body = [
        tag("h1", comparison.title),
        tag("p", text.caption(comparison), class_="note"),
        [tag("p", warning, class_="warning") for warning in comparison.warnings],
        _best(best, text.ties(comparison)) if best else "",
        _table(comparison),
        _section("Curves", *figures.curves(store, comparison)),
        _section("Settings", *figures.settings(comparison)),
        _section("Speed", *figures.speed(comparison)),
        _section("The best run's predictions", "", _predictions(store, best) if best else []),
    ]
    return "<!doctype html>\n" + tag("html", tag("head", head), tag("body", body), lang="en")


def _section(heading: str, note: str, contents: Sequence[Content]) -> Content:
    if not contents:
        return ""
    parts = [
        tag("h2", heading),
        tag("p", note, class_="note") if note else "",
        tag("div", contents, class_="figures"),
    ]
    return tag("section", parts)


def _best(best: Summary, ties: str) -> Content:
    command = best.repeat_command()
    at_step = "" if best.best_step is None else f" at step {best.best_step:,}"
    score = f" ({best.run.id[:8]}), {wording.score(best.best)}{at_step}{ties}."
    return tag(
        "div",
        tag("p", "Best run: ", tag("b", best.run.name), score),
        tag("pre", command, title="The command that repeats it") if command else "",
        class_="best",
    )


def _table(comparison: Comparison) -> Content:
    groups = comparison.groups[:MOST_ROWS]
    columns = [*text.differences(comparison, groups), *text.measures(groups)]
    headings = [tag("th", column.heading, class_=_alignment(column)) for column in columns]
    rows = []
    for place, group in enumerate(groups):
        swatch = tag("td", figures.swatch(figures.colour(place)))
        cells = [tag("td", column.cells[place], class_=_alignment(column)) for column in columns]
        names = ", ".join(f"{member.run.name} ({member.run.id[:8]})" for member in group.members[:10])
        rows.append(tag("tr", swatch, cells, class_=figures.group_class(place), title=names))
    table = tag("table", tag("thead", tag("tr", tag("th"), headings)), tag("tbody", rows))
    parts = [tag("div", table, class_="table")]
    if hidden := len(comparison.groups) - len(groups):
        parts.append(tag("p", f"... and {hidden:,} more. compare --csv lists every run.", class_="note"))
    return parts


def _alignment(column: TableColumn) -> str | None:
    return "number" if column.numeric else None


def _predictions(store: Store, best: Summary) -> list[Content]:
    shown: list[Content] = []
    for name in PICTURE_NAMES:
        with suppress(FileNotFoundError):
            # As an image, a file from a shared server can run no script.
            content = base64.b64encode(fetch(store, best.run, name).read_bytes()).decode()
            description = name.removesuffix(".svg").replace("_", " ")
            shown.append(tag("img", src=f"data:image/svg+xml;base64,{content}", alt=description))
    with suppress(FileNotFoundError):
        replies = fetch(store, best.run, f"replies/step-{best.best_step or 0:09d}.txt")
        shown.append(tag("pre", replies.read_text("utf-8", errors="replace"), class_="replies"))
    return shown
