"""What a caller of the served model is told, and what a run that starts from another is."""

from pathlib import Path

import mlflow.pyfunc
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException

import orchestrator

TABLE = ["+experiment=table", "data.target=label", "trainer.max_steps=2", "trainer.batch_size=8"]


def write_rows(name, factor=1):
    sizes = (row * row % 41 for row in range(40))
    rows = (f"{size * factor},{'ab'[size % 2]},{7 if size > 20 else 10}\n" for size in sizes)
    Path(name).write_text("size,city,label\n" + "".join(rows), "utf-8")


@pytest.mark.slow
def test_callers_get_typed_labels_errors_and_warnings(cli):
    write_rows("rows.csv")
    orchestrator.train([*TABLE, "data.path=rows.csv", "run_name=first"])
    orchestrator.load("first").export("exported")
    served = mlflow.pyfunc.load_model(str(next(Path("mlruns").rglob("MLmodel")).parent))
    assert served.metadata.get_output_schema().inputs[0].type.name == "long"

    answer = served.predict(pd.DataFrame({"size": [3, 30], "city": ["a", "b"]}))
    likelier = [7 if chance > 0.5 else 10 for chance in answer["probability_7"]]
    assert answer["prediction"].tolist() == likelier and "warning" not in answer
    assert orchestrator.load("exported").predict({"size": 3, "city": "a"})["prediction"][0] == str(
        likelier[0]
    )
    fine, unseen, empty = served.predict(pd.DataFrame({"size": [3, 3, None], "city": [*"aza"]}))["warning"]
    assert not fine and unseen.startswith("city has a value") and empty.startswith("size is missing")
    with pytest.raises(MlflowException, match="size is 'abc', which is no number"):
        served.predict(pd.DataFrame({"size": ["abc"], "city": ["a"]}))
    Path("bad.csv").write_text("size,city\n1,a\nabc,b\n", "utf-8")
    refused = cli("predict", "first", "bad.csv")
    assert refused.returncode == 2 and "line 3: size is 'abc'" in refused.stderr

    write_rows("grams.csv", factor=1000)
    kept = cli(*TABLE, "data.path=grams.csv", "init_from=first").stderr
    assert "Keeping the scaling of numbers from first" in kept and "kept scaling: size lies at" in kept
    refitted = cli("fork", "first", "data.path=grams.csv", "data.refit_scaling=true", "trainer.max_steps=3")
    assert refitted.returncode == 0 and "kept scaling" not in refitted.stderr
