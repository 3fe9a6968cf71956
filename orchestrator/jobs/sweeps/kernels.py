"""A started trial must go on with the CPU kernels that it recorded, and a worker chooses its own once."""

from dataclasses import dataclass

from orchestrator.jobs.spec import JobSpec
from orchestrator.runs.numerics import Numerics
from orchestrator.runs.open_run import stored_numerics
from orchestrator.runtime.devices.device import use_device
from orchestrator.runtime.devices.process_state import state
from orchestrator.runtime.devices.runtime import kernels_in_use
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.connection import open_store
from orchestrator.store.tracking.lookup import runs_tagged


@dataclass(frozen=True)
class OtherKernels:
    """A job's result when nothing was trained, as it needs a worker that has started with these."""

    kernels: str


def other_kernels(spec: JobSpec) -> OtherKernels | None:
    """Return the kernels that the trial has recorded or inherits in a folder, unless this worker has them."""
    recorded = _recorded(spec)
    if spec.source_folder and not recorded:
        recorded = Numerics.read(spec.source_folder)
    # A worker that was started for them has come as near as the machine and the user's settings allow.
    if not recorded or recorded.kernels == state.assigned_kernels:
        return None
    if spec.config.device.workers == 1:
        # Now, or the trial would make the rest of the choice, for all later trials too.
        with use_device(spec.config.device):
            pass
    if recorded.kernels == kernels_in_use():
        return None
    return OtherKernels(recorded.kernels)


def _recorded(spec: JobSpec) -> Numerics | None:
    store = open_store(spec.tracking_uri)
    runs = [run for run in runs_tagged(store, spec.trial_tags) if not run.has_ended]
    if runs and spec.config.data.folds:
        runs += runs_tagged(store, {tags.PARENT: runs[0].id})
    return next(filter(None, (stored_numerics(store, run) for run in runs)), None)
