"""Whether a sweep's trials are scored alike, so that one of them can be called the best."""

from orchestrator.config.schema import as_dict, flatten
from orchestrator.errors import UserError
from orchestrator.jobs.sweeps.data import SharedData
from orchestrator.jobs.sweeps.plan import SweepPlan
from orchestrator.store.tracking.comparable import scoring_settings
from orchestrator.terminal import listed

# These measure the machine, whatever it learns.
_OF_THE_MACHINE = ("throughput/", "time/", "system/")
_SEARCHES_THAT_IGNORE_SCORES = ("grid", "random")


def why_unranked(plan: SweepPlan, data: SharedData, metric: str | None) -> str | None:
    """Return what keeps the trials' scores from comparing, or None if they do.

    Args:
        metric: What ranks the trials. None until a trial has said what its task measures.
    """
    metric = metric or plan.shared.search.metric or plan.shared.trainer.monitor
    if plan.workload.reads_own_data or (metric or "").startswith(_OF_THE_MACHINE):
        return None
    configs = plan.checked
    settings = [set(scoring_settings(flatten(as_dict(config)), metric)) for config in configs]
    if differing := set.union(*settings) - set.intersection(*settings):
        return f"the trials differ in {listed(sorted({key for key, _ in differing}), 3)}"
    if len({data.scored_rows(config) for config in configs}) > 1:
        return "the trials are scored on different rows"
    return None


def require_usable_scores(plan: SweepPlan, data: SharedData, metric: str | None = None) -> None:
    """Refuse a search that would choose or prune trials by scores that do not compare."""
    kind = plan.shared.search.kind
    if kind in _SEARCHES_THAT_IGNORE_SCORES:
        return
    if reason := why_unranked(plan, data, metric):
        raise UserError(
            f"search={kind} compares scores, but {reason}.\n"
            "Start one sweep for each, or use search=grid or random, which train them without ranking."
        )


def require_one_validation_share(plan: SweepPlan, data: SharedData) -> None:
    """Refuse a sweep over models whose own defaults hold out different shares of the rows."""
    if "model" not in plan.space.axes or "data.validation_fraction" in plan.space.axes:
        return
    fractions = {config.data.validation_fraction for config in plan.checked}
    if len(fractions) > 1 and why_unranked(plan, data, None):
        raise UserError(
            "These models are validated on different shares of the rows, so their scores would not compare.\n"
            f"Give them one, as in data.validation_fraction={max(fractions)}."
        )
