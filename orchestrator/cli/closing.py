"""The lines that end a run."""

import contextlib
import sys

from orchestrator.config.schema import Config
from orchestrator.engine.callbacks.display import scores_text
from orchestrator.inference.fold_runs import OUT_OF_FOLD
from orchestrator.jobs.folds import SPREAD_SUFFIX, trains_all_folds
from orchestrator.reports import wording
from orchestrator.runs.provenance import command_for
from orchestrator.runs.result import RunResult, mark_reported
from orchestrator.store.tracking.artifacts import fetch
from orchestrator.store.tracking.connection import store_at
from orchestrator.store.tracking.store import Store
from orchestrator.terminal import note, score_text
from orchestrator.workloads.registry import workload_of

_STOPPED_BY = {
    "patience": ", when the score stopped improving (trainer.patience)",
    "hook": ", when a hook stopped it",
    "pruning": ", when it was pruned",
    "time": ", when its time was up (trainer.max_minutes)",
}


def point_to_table_model(config: Config) -> None:
    if config.name in ("table", "regression") and config.model["_target_"] == "orchestrator.models.mlp.mlp":
        note("Also try the model made for tables: model=table_ensemble")


def report(result: RunResult, config: Config, tracking_uri: str | None) -> None:
    """Print the result of a job with this config. From then on, the same command starts a new run."""
    store = store_at(tracking_uri)
    # A program that owns the process has the standard output to itself.
    output = sys.stderr if workload_of(config).owns_process else sys.stdout
    with contextlib.redirect_stdout(output):
        if trains_all_folds(config):
            _print_means(result, store)
        else:
            _print_scores(result, store)
    output.flush()
    mark_reported(result, tracking_uri)


def _print_scores(result: RunResult, store: Store) -> None:
    why = _STOPPED_BY.get(result.stopped_by or "", "")
    print(f"Finished {result.name} ({result.id[:12]}) after {result.steps:,} steps{why}.")
    last = "train/"
    if result.best_score is not None:
        print(f"  best  {result.main_metric} {score_text(result.best_score)} at step {result.best_step:,}")
        if any(name.startswith("val/") for name in result.metrics):
            last = "val/"
    for label, prefix in (("last", last), ("test", "test/")):
        scores = {
            name: value
            for name, value in result.metrics.items()
            if name.startswith(prefix) and name != "train/learning_rate"
        }
        if scores:
            print(f"  {label}  {scores_text(scores)}")
    if store.uri.startswith(("http://", "https://")):
        print(f"Open it: {store.shown_uri}")
    else:
        print(f"Open it: {command_for(store, 'ui', result.id[:12])}")


def _print_means(result: RunResult, store: Store) -> None:
    print(f"Finished {result.name} ({result.id[:12]}). Mean and standard deviation over the folds:")
    metrics = result.metrics
    main = result.main_metric
    names = [name for name in metrics if name + SPREAD_SUFFIX in metrics]
    names = [name for name in names if name == main or not name.startswith("train/")]
    for name in sorted(names, key=lambda name: (name != main, name.startswith("test/"), name)):
        score = wording.score(metrics[name], metrics[name + SPREAD_SUFFIX])
        print(f"  {name:<{max(map(len, names))}}  {score}")
    with contextlib.suppress(FileNotFoundError):
        print(f"Out-of-fold predictions: {fetch(store, store.get_run(result.id), OUT_OF_FOLD)}")
        print(f"Predict with the folds' average: {command_for(store, 'predict', result.id[:12], 'INPUT')}")
