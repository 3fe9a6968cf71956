"""Which runs' scores can be ranked against each other."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from orchestrator.config.script import FIT_CALL
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.store import RunInfo

# These say what is predicted, how much each row counts, and how hard the choice is.
_TARGET_KEYS = ("data.target", "data.weight", "data.negatives", "task.ignore_class")
# These, and the keys below them, say what a loss measures and in which units.
_LOSS_KEYS = ("task._target_", "task.loss", "task.loss_weights", "task.standardize")
_DEFAULTS = {"data.negatives": "0", "task.standardize": "auto"}


class ScoreBasis(NamedTuple):
    """What a score was measured on. Scores compare only if all of it is equal."""

    metric: str | None
    data: str | None
    rows: str | None
    target: tuple[tuple[str, str], ...]


def basis_of(run: RunInfo, metric: str | None) -> ScoreBasis:
    data = run.tags.get(tags.DATA_FINGERPRINT)
    rows = run.tags.get(tags.VALIDATION_FINGERPRINT)
    if run.script and not rows:
        # Nothing shows what it was scored on, so it compares only with runs of the same program.
        program = run.tags.get(tags.CODE_HASH) if run.script == FIT_CALL else run.script
        data = f"{data} {program}"
    return ScoreBasis(metric, data, rows, scoring_settings(run.params, metric))


def scoring_settings(settings: Mapping[str, Any], metric: str | None) -> tuple[tuple[str, str], ...]:
    """Return those of a run's settings, by dotted key, that decide what this metric means."""
    keys = [key for key in _TARGET_KEYS if key in settings]
    if metric and metric.rpartition("/")[2] == "loss":
        keys += sorted(key for key in settings if ".".join(key.split(".")[:2]) in _LOSS_KEYS)
    values = ((key, str(settings[key])) for key in keys)
    return tuple((key, value) for key, value in values if value not in ("None", _DEFAULTS.get(key)))
