"""Start a sweep, or continue a stored one."""

from collections.abc import Sequence

from orchestrator.config.overrides import key_of, script_overrides
from orchestrator.config.search_path import ConfigDir
from orchestrator.config.user_code import code_root
from orchestrator.credentials.lookups import require_secrets
from orchestrator.errors import UserError
from orchestrator.jobs.spec import as_words
from orchestrator.jobs.sweeps import parent as parents
from orchestrator.jobs.sweeps.comparable import require_one_validation_share, require_usable_scores
from orchestrator.jobs.sweeps.data import SharedData
from orchestrator.jobs.sweeps.driver import on_ray
from orchestrator.jobs.sweeps.plan import SweepPlan, widened
from orchestrator.jobs.sweeps.population import Population
from orchestrator.jobs.sweeps.record import CODE, FOLDER, SweepRecord
from orchestrator.jobs.sweeps.script_sweep import with_shared_seed
from orchestrator.jobs.sweeps.session import Sweep, SweepResult
from orchestrator.jobs.sweeps.space import space_of_command
from orchestrator.runtime.clock import TimeLedger
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.artifacts import fetch_required
from orchestrator.store.tracking.connection import open_store, store_at
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.store.tracking.run_folder import RunFolder
from orchestrator.store.tracking.store import RunInfo, Store


def sweep(overrides: Sequence[str] | str) -> SweepResult:
    """Run a sweep, or continue it, as `-m` does.

    Args:
        overrides: As on the command line. For a script, its name and arguments come last:
            `["script.args.lr=1e-3,1e-2", "train.py"]`.

    Returns:
        The sweep, with its `id`, `name`, `trials` and `best` trial. A trial has `choices`, `state`, `score`,
        `run_id` and `error`; one that has failed raises nothing.

    Raises:
        UserError: For a bad config, bad input or a missing device.
    """
    return start_sweep(script_overrides(as_words(overrides))).reported()


def start_sweep(overrides: Sequence[str], config_dir: ConfigDir = None) -> SweepResult:
    ledger = TimeLedger()
    plan = SweepPlan.of(space_of_command(overrides, config_dir), config_dir)
    uri = plan.shared.tracking.uri
    with on_ray(plan, store_at(uri)) as executor:
        data = SharedData.for_plan(open_store(uri, create=not plan.relative_source), plan)
        plan = parents.settle_source(data, plan)
        fingerprints = data.prepare_all(plan.checked)
        require_one_validation_share(plan, data)
        require_usable_scores(plan, data)
        with parents.open_sweep(data.store, plan, fingerprints, overrides) as parent:
            RunFolder(data.store, parent.id).mark_unreported()
            plan = with_shared_seed(plan, SweepRecord(parent.files / FOLDER))
            return _sweep_type(plan)(plan, parent, data, fingerprints, ledger).run(executor)


def resume_sweep(
    store: Store, run: RunInfo, overrides: Sequence[str], config_dir: ConfigDir = None
) -> SweepResult:
    ledger = TimeLedger()
    stored = SweepRecord(fetch_required(store, run, FOLDER))
    space = stored.space()
    # Stop before any trial fails for want of a secret.
    keys = [*map(key_of, (*space.fixed, *overrides)), *space.axes]
    require_secrets(stored.folder / CODE, given=[key.removeprefix("script.set.") for key in keys])
    with code_root(stored.folder / CODE):
        plan = widened(space, overrides, stored.config_dir or config_dir, run.tags.get(tags.INITIALISED_FROM))
        with on_ray(plan, store) as executor:
            data = SharedData(store, [run])
            fingerprints = data.prepare_all(plan.checked)
            if not set(stored.fingerprints()) <= set(fingerprints):
                raise UserError(
                    f"The data or the pretrained model has changed since the sweep {run.name} started.\n"
                    "Put it back, pass its new place as data.path, or start a new sweep with -m."
                )
            if plan.space.axes != space.axes:
                objective = stored.objective()
                require_usable_scores(plan, data, objective.metric if objective else None)
            with Recorder.reopen(store, run) as parent:
                return _sweep_type(plan)(plan, parent, data, fingerprints, ledger).run(executor)


def _sweep_type(plan: SweepPlan) -> type[Sweep]:
    return Population if plan.shared.search.kind == "pbt" else Sweep
