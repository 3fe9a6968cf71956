"""Find the runs of a cross-validation. This imports no TensorFlow."""

from orchestrator.errors import UserError
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.lookup import runs_tagged
from orchestrator.store.tracking.store import RunInfo, Store

HELD_OUT = "held-out.parquet"  # among a fold's files: its predictions for its validation rows
OUT_OF_FOLD = "out-of-fold.csv"  # among the parent's: those of all folds


def has_folds(run: RunInfo) -> bool:
    """Return whether it is the parent of a cross-validation."""
    return run.folds > 0


def folds_of(store: Store, parent: RunInfo) -> list[RunInfo]:
    """Return a parent's folds, in order.

    Raises:
        UserError: Unless all of them have finished.
    """
    finished = [run for run in runs_tagged(store, {tags.PARENT: parent.id}) if run.status == "FINISHED"]
    folds = {int(run.tags[tags.TRIAL]): run for run in reversed(finished)}
    if tags.PRUNED in parent.tags:
        raise UserError(f"Its sweep pruned {parent.name} before its last fold.\nName one of its folds.")
    if len(folds) < parent.folds:
        raise UserError(
            f"Only {len(folds)} of the {parent.folds} folds of {parent.name} have finished.\n"
            "Resume it, or name one of its folds."
        )
    return [folds[number] for number in range(parent.folds)]
