"""Score a loaded run in the batches that training used, so that the logged score comes out again."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import yaml

from orchestrator.config.data import DataSettings
from orchestrator.data.batches import in_order
from orchestrator.data.cache.arrays import ArrayRows
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.dataset import Dataset
from orchestrator.data.fields import Batch, Field, Rows
from orchestrator.data.negatives import with_negatives
from orchestrator.engine.evaluation import Scorer, evaluation_batch_size
from orchestrator.errors import UserError
from orchestrator.inference.model_files import CONFIG, ModelFiles
from orchestrator.inference.outputs import joined
from orchestrator.redaction import with_environment

_PREFIXES = {"validation": "val", "test": "test"}


@dataclass(frozen=True)
class RunSettings:
    data: dict
    batch_size: int
    is_script: bool


def read_settings(files: ModelFiles, fields: Mapping[str, Field]) -> RunSettings:
    config = yaml.safe_load(files.parts[CONFIG].read_bytes())
    trainer = config["trainer"]
    batch_size = evaluation_batch_size(fields, trainer["batch_size"], trainer["accumulate"] or 1)
    return RunSettings(config["data"], batch_size, bool(config.get("script", {}).get("path")))


def score_pieces(scorer: Scorer, pieces: Iterable[Rows], settings: RunSettings) -> dict[str, float]:
    if settings.data["negatives"]:
        # Negatives are drawn from all the rows, so these cannot stream.
        rows = ArrayRows(_stacked([rows.take(np.arange(len(rows))) for rows in pieces]))  # type: ignore[arg-type]
        pieces = with_negatives({"input": rows}, settings.data["negatives"]).values()
    return scorer(batch for rows in pieces for batch in in_order(rows, settings.batch_size)).scores


def own_data(
    preprocessor: Preprocessor, settings: RunSettings, fingerprint: str | None, describe: bool = True
) -> Dataset:
    """The data that the run's config names, encoded as the run encodes it."""
    from orchestrator.data.prepare import prepare
    from orchestrator.data.read.sources.source import with_own_downloads

    return prepare(
        with_own_downloads(DataSettings(**with_environment(settings.data)), fingerprint),
        preprocessor=preprocessor,
        describe=describe,
    )


def score_own_data(
    scorer: Scorer, preprocessor: Preprocessor, settings: RunSettings, files: ModelFiles
) -> dict[str, float]:
    try:
        dataset = own_data(preprocessor, settings, files.data_fingerprint)
    except UserError as error:
        raise UserError(
            f"{error}\nWithout the run's own data, name a file to score: evaluate RUN FILE"
        ) from None
    known = dataset.under_fingerprint(files.data_fingerprint or dataset.fingerprint)
    if known is None:
        # Rows that it was trained on could now fall among the validation rows.
        raise UserError(
            "The data has changed since the run was trained, so its validation rows are not known.\n"
            "Put the data back, or name a file to score: evaluate RUN FILE"
        )
    if files.validation_fingerprint not in (None, known.validation_fingerprint):
        raise UserError(
            "The data is now read otherwise than when the run was trained, so its validation rows are not "
            "known.\nName a file to score: evaluate RUN FILE"
        )
    splits = with_negatives(dataset.splits, settings.data["negatives"])
    if not splits.keys() & _PREFIXES.keys():
        raise UserError("The run has no validation or test rows.\nName a file to score: evaluate RUN FILE")
    return {
        f"{prefix}/{name}": value
        for split, prefix in _PREFIXES.items()
        if split in splits
        for name, value in scorer(in_order(splits[split], settings.batch_size)).scores.items()
    }


def _stacked(batches: list[Batch]) -> Batch:
    return {name: joined([batch[name] for batch in batches]) for name in batches[0]}
