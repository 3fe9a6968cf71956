"""A comparison as one HTML page, with no script and nothing to fetch."""

import base64
from collections.abc import Sequence
from contextlib import suppress

from orchestrator.reports import figures, text, wording
from orchestrator.reports.charts import render
from orchestrator.reports.comparison import Comparison, compare
from orchestrator.reports.lineage import lineage
from orchestrator.reports.pictures import NAMES as PICTURE_NAMES
from orchestrator.reports.summary import Summary
from orchestrator.store.tracking.artifacts import fetch
from orchestrator.store.tracking.store import Store

MOST_ROWS = 200


def comparison_page(store: Store, run_ids: Sequence[str]) -> str:
    """Return the page for these runs. A sweep stands for its trials."""
    return page_of(store, compare(store, [store.get_run(run_id) for run_id in run_ids]))


def page_of(store: Store, comparison: Comparison) -> str:
    groups = comparison.groups[:MOST_ROWS]
    best = comparison.best
    families = lineage(store, comparison)
    settings = figures.SettingFigures([], [])
    if not families:  # a member's score is not owed to the values that it had last
        settings = figures.setting_figures(comparison)
    command = replies = None
    pictures = {}
    if best:
        command = best.repeat_command(store)
        replies = _replies(store, best)
        pictures = _pictures(store, best)
    return render(
        "page.html",
        comparison=comparison,
        best=best,
        command=command,
        groups=groups,
        columns=[*text.differences(comparison, groups), *text.measures(groups)],
        curves=figures.curves(store, comparison),
        families=families,
        scatters=settings.scatters,
        importance=settings.importance,
        pictures=pictures,
        replies=replies,
        figures=figures,
        text=text,
        score=wording.score,
    )


def _pictures(store: Store, best: Summary) -> dict[str, str]:
    """Return the run's pictures in base64, by their description."""
    pictures = {}
    for name in PICTURE_NAMES:
        with suppress(FileNotFoundError):
            content = fetch(store, best.run, name).read_bytes()
            pictures[name.removesuffix(".svg").replace("_", " ")] = base64.b64encode(content).decode()
    return pictures


def _replies(store: Store, best: Summary) -> str | None:
    with suppress(FileNotFoundError):
        file = fetch(store, best.run, f"replies/step-{best.best_step or 0:09d}.txt")
        return file.read_text("utf-8", errors="replace")
    return None
