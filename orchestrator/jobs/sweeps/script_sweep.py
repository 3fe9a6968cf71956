"""What a sweep over a script adds: one fresh seed for its trials, and the files that they have read."""

import contextlib
from pathlib import Path

from orchestrator.config.seed import fresh_seed, typed_seed
from orchestrator.jobs.sweeps.plan import SweepPlan
from orchestrator.jobs.sweeps.record import PLAN, SweepRecord
from orchestrator.jobs.sweeps.space import Space
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch
from orchestrator.store.tracking.lookup import runs_tagged
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.workloads.registry import workload_of
from orchestrator.workloads.script import file_history


def with_shared_seed(plan: SweepPlan, record: SweepRecord) -> SweepPlan:
    """Return the plan with the seed that its sweep has or now draws, unless the command gives one."""
    space = plan.space
    is_given = plan.shared.seed or "seed" in space.axes or typed_seed(space.fixed) is not None
    if is_given or not plan.workload.draws_seed:
        return plan
    has_started = (record.folder / PLAN).exists()
    seed = typed_seed(record.space().fixed) if has_started else str(fresh_seed())
    if seed is None:
        return plan
    return SweepPlan.of(Space((f"seed={seed}", *space.fixed), space.axes), plan.configs.config_dir)


def changed_inputs(store: Store, sweep: RunInfo) -> list[str]:
    """Return the user's files that a trial of this sweep has read, and that have changed since."""
    if not workload_of(sweep).reads_own_data:
        return []
    for trial in runs_tagged(store, {tags.PARENT: sweep.id}):
        with contextlib.suppress(FileNotFoundError):
            history = file_history.read_history(fetch(store, trial, file_history.FILE))
            # What a trial has written lies in its own folder.
            originals = {path: facts for path, facts in history.items() if not facts.is_written}
            if changed := file_history.changed_inputs(originals, Path.cwd()):
                return changed
    return []
