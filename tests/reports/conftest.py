import itertools
import json
import shutil

import pytest

from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    return open_store(str(tmp_path_factory.mktemp("store") / "mlflow.db")).database


@pytest.fixture
def store(workdir, empty_database, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    shutil.copy(empty_database, workdir)
    store = open_store()
    capsys.readouterr()
    return store


@pytest.fixture
def add_run(store):
    """Record a run with the given validation accuracies, without training one. Each starts an hour later."""
    from mlflow.entities import Metric, Param

    hours = itertools.count()

    def add(
        name,
        scores=(0.5, 0.9, 0.8),
        *,
        params=None,
        metrics=None,
        more_tags=None,
        status="FINISHED",
        hour=None,
    ):
        start = (480_000 + (next(hours) if hour is None else hour)) * 3_600_000
        usual = {"seed": 0, "optimizer.learning_rate": 0.001, "trainer.epochs": 3, "run_name": name}
        params = usual | (params or {})
        run_tags = {
            tags.MAIN_METRIC: "val/accuracy",
            tags.DIRECTION: "maximize",
            tags.DEVICE: "CPU",
            tags.HOST: "here",
            tags.DATA_FINGERPRINT: "data",
            tags.VALIDATION_FINGERPRINT: "rows",
            tags.OVERRIDES: json.dumps(["+experiment=digits", f"seed={params['seed']}"]),
        }
        if scores:
            run_tags |= {tags.BEST_SCORE: max(scores), tags.BEST_STEP: 10 * (scores.index(max(scores)) + 1)}
        histories = {
            "val/accuracy": scores,
            "train/loss": [1 - score for score in scores],
            "throughput/examples_per_s": [1000] * len(scores),
            "time/total_s": [2 * count for count in range(1, len(scores) + 1)],
            "time/compute_s": [2 * count for count in range(1, len(scores) + 1)],
        } | (metrics or {})
        points = [
            Metric(key, value, start + index, 10 * (index + 1))
            for key, values in histories.items()
            for index, value in enumerate(values)
        ]
        run_tags = {key: str(value) for key, value in (run_tags | (more_tags or {})).items()}
        run_id = store.client.create_run(store.experiment_id("digits"), start, run_tags, name).info.run_id
        store.client.log_batch(run_id, points, [Param(key, str(value)) for key, value in params.items()])
        store.client.set_terminated(run_id, status, start + 6000)
        return run_id

    return add


@pytest.fixture
def sweep(add_run):
    """Two learning rates with two seeds each. The higher rate is better."""
    parent = add_run("sweep-1", (), more_tags={tags.SWEEP: "identity"})
    for rate, seed, best in [(0.001, 0, 0.70), (0.001, 1, 0.72), (0.01, 0, 0.90), (0.01, 1, 0.94)]:
        params = {"optimizer.learning_rate": rate, "seed": seed}
        add_run(
            f"learning_rate={rate},seed={seed}",
            (0.5, best, 0.6),
            params=params,
            more_tags={tags.PARENT: parent},
        )
    return parent


@pytest.fixture
def browser_page():
    """A page in headless Chromium, which can reach nothing but loopback."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    offline = [
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--no-proxy-server",
        "--disable-quic",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=offline)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(120_000)
        yield page
        browser.close()
