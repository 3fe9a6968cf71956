"""One trial as a worker runs it. It is an ordinary run, whose evaluations go to the driver."""

import os
from collections.abc import Mapping
from pathlib import Path

from orchestrator.compat.mlflow import import_mlflow
from orchestrator.errors import Stopped
from orchestrator.jobs.folds import trains_all_folds
from orchestrator.jobs.pieces import Waiting
from orchestrator.jobs.run import run
from orchestrator.jobs.spec import JobSpec
from orchestrator.jobs.supervision import Controls
from orchestrator.jobs.sweeps.folds import run_folds_here
from orchestrator.jobs.sweeps.kernels import OtherKernels, other_kernels
from orchestrator.jobs.sweeps.worker import DriverLink
from orchestrator.runs.result import RunResult
from orchestrator.runtime.devices.discovery import NO_GPU_MASK
from orchestrator.runtime.devices.process_state import state
from orchestrator.runtime.devices.quiet import import_tensorflow
from orchestrator.store.tracking.store import ServerUnavailable
from orchestrator.terminal import warn
from orchestrator.workloads.registry import workload_of

RETRY_EVERY_S = 5.0


def warm_up(
    working_folder: Path,
    variables: Mapping[str, str],
    trains_here: bool,
    may_choose: bool,
    kernels: str | None,
) -> None:
    """Ready a new worker. `may_choose` says that the driver, and not the user, has chosen the kernels."""
    import ray

    os.chdir(working_folder)
    os.environ.update(variables)
    gpu_ids = [str(gpu) for gpu in ray.get_gpu_ids()]
    if not gpu_ids:
        os.environ.update(NO_GPU_MASK)  # Ray leaves every GPU in sight of a worker that asked for none
    state.assign_gpus(gpu_ids)
    state.assign_kernels(kernels, owns_switch=may_choose)
    if trains_here:  # a script gets a process of its own
        state.choose_kernels(kernels)
        import_tensorflow()
        import_mlflow()


def run_trial(spec: JobSpec, link: DriverLink) -> RunResult | Waiting | OtherKernels:
    """Train one trial. While the tracking server is unavailable it waits, until the driver stops it."""
    has_warned = False
    while True:
        try:
            return _train(spec, link)
        except Waiting as waiting:
            return waiting.with_traceback(None)
        except ServerUnavailable as error:
            if not has_warned:
                warn(f"{str(error).splitlines()[0]} Trials wait for it; Ctrl-C stops the sweep.")
            has_warned = True
        if link.stop.wait(RETRY_EVERY_S):
            raise Stopped


def _train(spec: JobSpec, link: DriverLink) -> RunResult | OtherKernels:
    if not workload_of(spec.config).owns_process and (other := other_kernels(spec)):
        return other
    # A fold that was cut short would spoil the mean and the average of the others.
    time_up = None if spec.config.data.folds else link.time_up
    controls = Controls(link.stop, time_up, link.ask)
    if trains_all_folds(spec.config):
        return run_folds_here(spec, controls)
    return run(spec, controls)
