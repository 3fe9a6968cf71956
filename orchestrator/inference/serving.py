"""The loader that an `MLmodel` file names. Stored models depend on this module's name."""

import base64
import contextlib
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException

from orchestrator.data.columns.base import oddities_by_row
from orchestrator.errors import UserError
from orchestrator.inference.ensemble import raw_kinds
from orchestrator.inference.loader import open_folder
from orchestrator.inference.outputs import with_typed_labels


class ServedModel:
    def __init__(self, folder: Path) -> None:
        self._model = open_folder(folder)
        kinds = raw_kinds(self._model.preprocessors)
        self._images = [name for name, kind in kinds.items() if kind == "image"]
        self._takes_words = "words" in kinds.values()

    def predict(self, rows: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        if len(rows) == 1 and all(map(self._is_column, rows.iloc[0])):
            # MLflow takes columns that are all text for one row of lists.
            rows = pd.DataFrame(rows.iloc[0].to_dict())
        try:
            decoded = rows.assign(**{name: rows[name].map(_image) for name in self._images if name in rows})
            with oddities_by_row() as remarks:
                columns = self._model.predict(decoded, **(params or {}))
        except UserError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None
        columns = with_typed_labels(columns, self._model.preprocessors[0])
        answer = {name: values if values.ndim == 1 else list(values) for name, values in columns.items()}
        if remarks:  # the caller cannot read the server's log
            # Several folds may make the same remark.
            warnings = [" ".join(dict.fromkeys(remarks.get(row, ()))) for row in range(len(rows))]
            answer.setdefault("warning", warnings)
        return pd.DataFrame(answer)

    def _is_column(self, cell: Any) -> bool:
        """Return whether it is a list of texts. For a tagger, a list of single words is one sentence."""
        are_texts = isinstance(cell, list) and bool(cell) and isinstance(cell[0], str)
        return are_texts and not (self._takes_words and all(len(str(text).split()) < 2 for text in cell))


def _image(cell: Any) -> Any:
    """Decode text as a file's content in base64. It is never a path: no request may read our files."""
    if isinstance(cell, str):
        with contextlib.suppress(ValueError):
            return base64.b64decode(cell)
    elif not isinstance(cell, dict):
        return cell
    raise UserError("Send an image as an array of pixels, or as its file's content in base64.")


def _load_pyfunc(data: str) -> ServedModel:
    return ServedModel(Path(data).parent)
