"""Which runs' scores can be ranked against each other."""

from typing import NamedTuple

from orchestrator.config.script import FIT_CALL
from orchestrator.tracking import tags
from orchestrator.tracking.store import RunInfo

# These say what is predicted, how much each row counts, and how hard the choice is.
_TARGET_KEYS = ("data.target", "data.weight", "data.negatives")
_LOSS_KEYS = ("task.loss",)
_UNSET = (None, "None", "0")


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
    keys = list(_TARGET_KEYS)
    if metric and metric.endswith("/loss"):
        keys += _LOSS_KEYS
    target = tuple((key, run.params[key]) for key in keys if run.params.get(key) not in _UNSET)
    return ScoreBasis(metric, data, rows, target)
