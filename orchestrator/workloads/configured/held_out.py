"""A fold's predictions for the rows that it holds out."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.data.build.folds import held_out_rows
from orchestrator.data.dataset import Dataset
from orchestrator.files import write_atomically
from orchestrator.inference.fold_runs import HELD_OUT
from orchestrator.inference.mlflow_model import FOLDER
from orchestrator.inference.model_files import files_in_folder, is_model_folder
from orchestrator.inference.trained_model import with_predictions
from orchestrator.terminal import warn


def write_held_out(files: Path, dataset: Dataset) -> None:
    """Predict with the model that the run has just stored in `files`, if it has one."""
    if not is_model_folder(files / FOLDER) or "validation" not in dataset.splits:
        return
    table = held_out_rows(dataset.folder)
    rows = dataset.splits["validation"]
    if len(table) != len(rows):
        warn("there are no out-of-fold predictions: rows that were set aside share a line with others.")
        return
    content = pa.BufferOutputStream()
    pq.write_table(with_predictions(table, rows, files_in_folder(files / FOLDER)), content)
    write_atomically(files / HELD_OUT, content.getvalue().to_pybytes())
