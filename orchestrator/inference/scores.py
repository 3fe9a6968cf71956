"""Score a loaded run in the batches that training used, so that the logged score comes out again."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from orchestrator.data.cache.arrays import ArrayRows
from orchestrator.data.fields import Rows
from orchestrator.data.negatives import with_negatives
from orchestrator.errors import UserError
from orchestrator.inference.outputs import joined
from orchestrator.inference.reference import ReferenceModel

_PREFIXES = {"validation": "val", "test": "test"}


def score_data(model: ReferenceModel, data: Any) -> dict[str, float]:
    scorer = model.graph.scorer
    pieces = model.encode(data, with_target=True)
    if model.negatives:
        # Negatives are drawn from all the rows, so these cannot stream.
        arrays: Any = joined([rows.take(np.arange(len(rows))) for rows in pieces])
        pieces = with_negatives({"input": ArrayRows(arrays)}, model.negatives).values()
    return scorer(model.batches(pieces)).scores


def score_own_data(model: ReferenceModel) -> dict[str, float]:
    scorer = model.graph.scorer
    scores = {}
    with model.own_code():
        splits = _own_splits(model)
        for split, prefix in _PREFIXES.items():
            if split in splits:
                for name, value in scorer(model.batches([splits[split]])).scores.items():
                    scores[f"{prefix}/{name}"] = value
    return scores


def _own_splits(model: ReferenceModel) -> Mapping[str, Rows]:
    try:
        dataset = model.own_dataset(describe=True)
    except UserError as error:
        raise UserError(
            f"{error}\nWithout the run's own data, name a file to score: evaluate RUN FILE"
        ) from None
    known = dataset.under_fingerprint(model.files.data_fingerprint or dataset.fingerprint)
    if known is None:
        # Rows that it was trained on could now fall among the validation rows.
        raise UserError(
            "The data has changed since the run was trained, so its validation rows are not known.\n"
            "Put the data back, or name a file to score: evaluate RUN FILE"
        )
    if model.files.validation_fingerprint not in (None, known.validation_fingerprint):
        raise UserError(
            "The data is now read otherwise than when the run was trained, so its validation rows are not "
            "known.\nName a file to score: evaluate RUN FILE"
        )
    if dataset.splits.keys().isdisjoint(_PREFIXES):
        raise UserError("The run has no validation or test rows.\nName a file to score: evaluate RUN FILE")
    return with_negatives(dataset.splits, model.negatives)
