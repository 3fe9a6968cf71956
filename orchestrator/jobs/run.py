"""The life cycle of a run, whatever its workload and its origin."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from orchestrator.config.identity import Identity, forked_hash
from orchestrator.config.seed import fresh_seed, typed_seed
from orchestrator.config.targets import COMMON_TASK_KEYS
from orchestrator.credentials.lookups import require_secrets
from orchestrator.errors import RunFailed, UserError
from orchestrator.inference.model_files import CONFIG
from orchestrator.jobs import matching
from orchestrator.jobs.inheritance import take_over
from orchestrator.jobs.pieces import train_in_pieces
from orchestrator.jobs.spec import JobOrigin, JobSpec, using_code
from orchestrator.jobs.supervision import Controls, controls_of_parent, is_private, must_supervise, supervise
from orchestrator.runs.open_run import OpenRun, open_run, started_cadence, stored_numerics
from orchestrator.runs.provenance import fork_command
from orchestrator.runs.result import RunResult
from orchestrator.runs.stored_config import read_config
from orchestrator.runtime.devices.process_state import state
from orchestrator.store import migrations
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store, open_store_for_training
from orchestrator.store.tracking.store import RunInfo, Store
from orchestrator.workloads.base import Workload, WorkloadSetup
from orchestrator.workloads.features import Feature
from orchestrator.workloads.registry import workload_of


def run(spec: JobSpec, controls: Controls | None = None, workload: Workload | None = None) -> RunResult:
    """Train a job to its end, from wherever its run has got to.

    Args:
        controls: How a group stops or prunes the run.
        workload: One that holds live objects, in place of the one that the registry gives.

    Raises:
        UserError: For a bad config, bad input or a missing device.
        RunFailed: The run started and could not finish.
        Stopped: A signal has ended it, once it had saved.
        Waiting: Its schedule ends in a pause.
    """
    controls = controls or Controls()
    workload = workload or workload_of(spec.config)()
    if spec.config.trainer.max_minutes:
        workload.support.require(Feature.RUN_TIME)

    # Supervise: another process may have to do all that follows.
    if must_supervise(spec, workload):
        return supervise(functools.partial(_run_handed_over, *spec.to_json()), spec, workload, controls)

    with using_code(spec.code), started_cadence(spec.config, controls.stop, controls.time_up) as cadence:
        store = _open_store(spec, workload)
        if result := matching.ended_trial(store, spec):
            return result
        source = matching.source_of(store, spec)
        recorded = None
        if source and spec.origin in (JobOrigin.RESUME, JobOrigin.RERUN):
            recorded = stored_numerics(store, source)
        if recorded:
            state.choose_kernels(recorded.kernels)  # before the user's data code can import TensorFlow

        # Prepare and identify.
        identity = _prepare(workload, spec, store, source)
        run_tags = matching.first_tags(store, spec, identity, source)

        # Lock and open.
        opening = functools.partial(
            open_run,
            cadence,
            store,
            spec.config,
            run_tags,
            spec.name,
            recorded,
            workload.next_commands,
            records_numerics=workload.records_numerics,
        )
        opened = None
        try:
            with (
                matching.open_job(store, spec, run_tags, opening) as opened,
                matching.explaining_stops(store, spec, opened.recorder, opened.tags),
            ):
                take_over(opened, spec, source)
                if opened.earlier:
                    controls.before_continuing()
                opened = workload.adopt(_with_kept_values(opened, spec, workload))

                # Train and finish.
                return train_in_pieces(workload, opened, spec.schedule, controls.prune)
        except RunFailed:
            # A rerun that diverges has an end that can be compared with its original's.
            if opened and spec.origin is JobOrigin.RERUN:
                failed = store.get_run(opened.recorder.id)
                if tags.DIVERGED in failed.tags:
                    return RunResult.of(failed)
            raise


def _run_handed_over(text: str, withheld: Mapping[str, Any]) -> RunResult:
    spec = JobSpec.from_json(text, withheld)
    if spec.source and spec.code:
        # Stored code lacks its secrets. This process has to meet them too, or it could record one.
        require_secrets(spec.code, given=spec.config.script.set)
    return run(spec, controls_of_parent(spec))


def _open_store(spec: JobSpec, workload: Workload) -> Store:
    if workload.reads_own_data:
        return open_store(spec.tracking_uri)
    return open_store_for_training(spec.tracking_uri)  # a new one is created while the data is prepared


def _prepare(workload: Workload, spec: JobSpec, store: Store, source: RunInfo | None) -> Identity:
    setup = WorkloadSetup(
        spec.config,
        store,
        source=None if spec.origin is JobOrigin.INHERIT else source,
        continuable=functools.partial(matching.continuable_runs, store, spec),
        is_private=is_private(spec, workload),
        is_quiet=spec.parent is not None and spec.schedule[-1].pauses,
    )
    identity = workload.prepare(setup)
    if spec.fork_point:
        return dataclasses.replace(identity, settings=forked_hash(identity.settings, spec.fork_point))
    is_checked = spec.origin is JobOrigin.RESUME and not workload.reads_own_data
    if source and is_checked and identity.data != source.tags[tags.DATA_FINGERPRINT]:
        raise UserError(
            f"The data has changed since {source.name} was trained on it.\n"
            "Pass data.path=... for the old data, or go on with the new as another run: "
            f"{fork_command(store, source, spec.config, spec.overrides)}"
        )
    return identity


def _with_kept_values(opened: OpenRun, spec: JobSpec, workload: Workload) -> OpenRun:
    """Add what no command can say: the seed that a run draws, and the task keys that a migration gives it."""
    config = opened.config
    file = opened.recorder.files / CONFIG
    stored = None
    if file.exists():
        stored = migrations.run_config(read_config(file), opened.tags)
        task = stored["task"]
        kept = {key: task[key] for key in COMMON_TASK_KEYS if key in task and config.task.get(key) is None}
        config = dataclasses.replace(config, task=config.task | kept)
    has_seed = config.seed or typed_seed(spec.overrides) is not None or spec.source or spec.parent
    if workload.draws_seed and not has_seed:
        config = dataclasses.replace(config, seed=stored["seed"] if stored else fresh_seed())
    return dataclasses.replace(opened, config=config)
