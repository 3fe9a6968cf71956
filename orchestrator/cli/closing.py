"""The lines that end a run."""

from orchestrator.config.schema import Config
from orchestrator.engine.callbacks.display import scores_text
from orchestrator.runs.matching import mark_reported
from orchestrator.runs.provenance import command_for
from orchestrator.runs.result import RunResult
from orchestrator.store.tracking.session import store_at
from orchestrator.terminal import note, score_text

_STOPPED_BY = {
    "patience": ", when the score stopped improving (trainer.patience)",
    "hook": ", when a hook stopped it",
    "pruning": ", when it was pruned",
    "time": ", when its time was up (trainer.max_minutes)",
}


def point_to_table_model(config: Config) -> None:
    if config.name in ("table", "regression") and config.model["_target_"] == "orchestrator.models.mlp.mlp":
        note("Also try the model made for tables: model=table_ensemble")


def print_closing_lines(result: RunResult, tracking_uri: str | None) -> None:
    store = store_at(tracking_uri)
    why = _STOPPED_BY.get(result.stopped_by or "", "")
    print(f"Finished {result.name} ({result.id[:12]}) after {result.steps:,} steps{why}.")
    if result.best_score is not None:
        print(f"  best  {result.main_metric} {score_text(result.best_score)} at step {result.best_step:,}")
    is_validated = result.best_score is not None and any(name.startswith("val/") for name in result.metrics)
    for label, prefix in (("last", "val/" if is_validated else "train/"), ("test", "test/")):
        scores = {
            name: value
            for name, value in result.metrics.items()
            if name.startswith(prefix) and name != "train/learning_rate"
        }
        if scores:
            print(f"  {label}  {scores_text(scores)}")
    is_served = store.uri.startswith(("http://", "https://"))
    print(
        f"Open it: {store.shown_uri if is_served else command_for(store, 'ui', result.id[:12])}", flush=True
    )
    mark_reported(result, tracking_uri)
