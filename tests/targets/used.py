"""Train on a test's files, and use the run in every way."""

import mlflow.pyfunc
import pandas as pd

import orchestrator
from tests.runs import run_info

QUICK = ["trainer.epochs=6", "optimizer.learning_rate=0.01"]


def trained(*overrides):
    """The loaded model, and the last value of each metric."""
    result = orchestrator.train([*QUICK, *overrides])
    return orchestrator.load(result.id), run_info(result.id).metrics


def served(model, rows):
    """What a server answers from the model's export."""
    model.export("exported")
    return mlflow.pyfunc.load_model("exported").predict(pd.DataFrame(rows))


def picture(workdir, name):
    return next(workdir.rglob(name)).read_text("utf-8")
