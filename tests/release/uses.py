"""What a user does with the stored project. Each function runs in a fresh copy, and returns what they see.

`results-0.1.0.json` holds what each returned under version 0.1.0.
"""

import csv
import json
from pathlib import Path

import mlflow.pyfunc
import pandas as pd

from tests.release.project import (
    KILLED,
    SWEEP,
    SWEEP_NAME,
    all_runs,
    curves,
    json_of,
    output_of,
    run_named,
)


def listing(cli):
    fields = ("id", "kind", "status", "experiment", "parent", "metric", "best", "best_step", "params")
    return {run["name"]: {field: run[field] for field in fields} for run in json_of(cli, "runs")}


def predictions(cli, run):
    rows = json_of(cli, "predict", run, "new.csv")
    return {"rows": rows, "scores": json_of(cli, "evaluate", run, "new.csv")["metrics"]}


def own_scores(cli, run):
    return json_of(cli, "evaluate", run)


def resumed(cli):
    output_of(cli, "resume", "killed")
    return _outcome(run_named("killed"))


def repeated(cli):
    output_of(cli, *KILLED.split())
    return _outcome(run_named("killed")) | {"runs": len(all_runs())}


def extended(cli, run):
    epochs = int(run_named(run).data.params["trainer.epochs"])
    output_of(cli, "resume", run, f"trainer.epochs={epochs + 1}")
    return _outcome(run_named(run))


def forked(cli, run):
    output_of(cli, "fork", run, "optimizer.learning_rate=0.005", "trainer.epochs=3", "run_name=fork")
    fork = run_named("fork")
    return _outcome(fork) | {"origin": [fork.data.tags[name] for name in ("forked_from", "forked_at_step")]}


def exported(cli, run):
    output_of(cli, "export", run, "again")
    return json_of(cli, "predict", "again", "new.csv")


def served_export(cli):
    return _served("exported")


def served_run(cli):
    output_of(cli, "runs")  # any command points the store at the folder's new place
    return _served(f"{run_named('price').info.artifact_uri}/model")


def sweep_repeated(cli):
    output_of(cli, *SWEEP.split())
    sweep = run_named(SWEEP_NAME)
    trials = [run for run in all_runs() if run.data.tags.get("mlflow.parentRunId") == sweep.info.run_id]
    trials.sort(key=lambda run: run.data.params["optimizer.learning_rate"])
    return {
        "sweep": _outcome(sweep),
        "trials": [_outcome(run) for run in trials],
        "started_before": [run.info.run_id for run in trials[:2]],
        "best": [run.info.run_id for run in trials].index(sweep.data.tags["best_trial"]),
    }


def _outcome(run):
    return {
        "status": run.info.status,
        "resumed_at_steps": run.data.tags.get("resumed_at_steps"),
        "curves": curves(run),
        "tags": dict.fromkeys(sorted(run.data.tags), True),
    }


def _served(folder):
    model = mlflow.pyfunc.load_model(folder)
    with Path("new.csv").open(encoding="utf-8", newline="") as file:
        rows = pd.DataFrame(csv.DictReader(file))[model.metadata.get_input_schema().input_names()]
    return {
        "loader": model.metadata.flavors["python_function"]["loader_module"],
        "rows": json.loads(model.predict(rows).to_json(orient="records")),
    }


def _each(use, *runs):
    return {f"{use.__name__} {run}": lambda cli, run=run: use(cli, run) for run in runs}


USES = {
    **{use.__name__: use for use in (listing, resumed, repeated, served_export, served_run, sweep_repeated)},
    **_each(predictions, "killed", "text", "chatbot", "price", "binary", "exported", SWEEP_NAME),
    **_each(own_scores, "price", "rescaled"),
    **_each(extended, "text", "chatbot", "price", "binary", "rescaled", "replicas"),
    **_each(forked, "killed", "binary"),
    **_each(exported, "killed", "text", "price"),
}
# TensorFlow fixes its devices and Ray its workers' folder when they start.
NEED_A_PROCESS = ("extended replicas", "sweep_repeated")
