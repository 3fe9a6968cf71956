import json
import re
from itertools import product

import numpy as np
import pytest

from orchestrator.reports.comparison import compare
from orchestrator.reports.lineage import lineage
from orchestrator.reports.page import comparison_page
from orchestrator.reports.pictures import confusion_matrix
from orchestrator.store.tracking import tags

MARKUP = '<img src=x onerror="document.title=1">한국어'


def test_a_long_curve_is_thinned_and_keeps_its_spike(store, add_run):
    losses = [1.0] * 900
    losses[433] = 5.0
    page = comparison_page(store, [add_run("long", metrics={"train/loss": losses})])

    points = re.search(r'<polyline points="([^"]*)"', page)[1].split()
    assert len(points) < 300
    assert len({point.split(",")[1] for point in points}) == 2


def test_a_populations_page_draws_each_heir_from_its_ancestor_and_the_line_to_the_best(store, add_run):
    parent, ids = add_run("sweep-1", (), more_tags={tags.SWEEP: "identity"}), []
    for rate, best, source, since, steps in [
        (0.1, 0.6, None, 0, 10),
        (0.2, 0.7, None, 0, 20),
        (0.3, 0.8, 1, 10, 30),
        (0.4, 0.9, 2, 20, 30),
    ]:
        own = {tags.PARENT: parent, tags.TRIAL: len(ids), tags.STEPS: steps}
        own |= {tags.DESCENDS_FROM: ids[source], tags.DESCENDS_AT: since} if since else {}
        ids.append(add_run(MARKUP, (0.5, best), params={"optimizer.learning_rate": rate}, more_tags=own))

    tree, rates = lineage(store, compare(store, [store.get_run(parent)]))

    assert [name for _, name in tree.chart.y.ticks] == ["1", "2", "3", "0"]
    assert rates.branches[1].points == [(10, 0.2), (10, 0.3), (30, 0.3)]
    assert rates.best == [(0, 0.2), (10, 0.2), (10, 0.3), (20, 0.3), (20, 0.4), (30, 0.4)]
    page = comparison_page(store, [parent])
    assert re.findall("<h2>(.*)</h2>", page) == ["Lineage", "Curves", "Speed"]
    assert "<img src=x" not in page


def test_runs_without_scores_or_with_infinite_ones_still_give_a_page(store, add_run):
    ids = [
        add_run("nothing", (), status="FAILED"),
        add_run("exploded", metrics={"train/loss": [1, float("inf"), float("nan")]}, params={"seed": 1}),
    ]

    page = comparison_page(store, ids)

    assert "nothing failed" in page
    assert not re.search(r"\b(nan|inf)\b", page)


@pytest.mark.parametrize("file", ["folder", ".", "x" * 300], ids=["folder", "dot", "too long"])
def test_a_page_that_cannot_be_written_is_a_users_error(cli, add_run, workdir, file):
    (workdir / "folder").mkdir()

    result = cli("compare", add_run("one"), "--html", file)

    assert result.returncode == 2
    assert f"Cannot write {file}" in result.stderr
    assert "unfinished" not in result.stderr


def test_in_a_browser_the_page_has_its_figures_fetches_nothing_and_keeps_names_as_text(
    cli, store, sweep, add_run, workdir, browser_page
):
    trial_tags = {tags.PARENT: sweep, tags.RESUMED_AT: json.dumps([15])}
    best = add_run(MARKUP, (0.5, 0.99), params={"model.activation": MARKUP}, more_tags=trial_tags)
    store.client.log_text(
        best, confusion_matrix(np.arange(2), np.arange(2), ["긍정", "부정"]), "confusion_matrix.svg"
    )
    store.client.log_text(best, f"reply: {MARKUP}", "replies/step-000000020.txt")
    assert cli("compare", sweep, "--html", "report.html").returncode == 0
    page, requests, complaints = browser_page, [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    page.goto((workdir / "report.html").as_uri())

    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert complaints == []
    assert page.title() == "sweep-1"
    assert page.inner_text(".best b") == MARKUP
    assert page.inner_text(".best pre") == "python -m orchestrator +experiment=digits seed=0"
    assert page.inner_text(".replies") == f"reply: {MARKUP}"
    assert MARKUP in page.inner_text("table")
    curves = product(["train/loss", "val/accuracy"], ["step", "seconds after start-up"])
    settings = product(["best val/accuracy"], ["optimizer.learning_rate", "model.activation", "seed"])
    charts = {chart.get_attribute("aria-label") for chart in page.locator("svg").all()}
    assert charts == {f"{y} against {x}" for y, x in (*curves, *settings)}
    captions = ["Parameter importance", "Throughput, in examples per second", "Where the time went"]
    assert page.locator("figcaption").all_inner_texts() == captions
    assert page.locator("circle.resume").count() == 4
    assert page.locator("img").evaluate("image => image.naturalWidth") > 100

    page.hover("tr.g1")
    opacity = "mark => getComputedStyle(mark).opacity"
    assert [page.locator(f"g.g{place}").first.evaluate(opacity) for place in (0, 1)] == ["0.12", "1"]

    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 400
