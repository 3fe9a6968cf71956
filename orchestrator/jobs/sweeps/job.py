"""One trial as a worker runs it. It is an ordinary run, whose evaluations go to the driver."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.compat.mlflow import import_mlflow
from orchestrator.config.schema import Config
from orchestrator.config.user_code import code_root
from orchestrator.errors import Stopped
from orchestrator.jobs.scripts.trial import run_script_trial
from orchestrator.jobs.sweeps.kernels import OtherKernels, other_kernels
from orchestrator.jobs.sweeps.member import MemberRound, Waiting, train_member
from orchestrator.jobs.sweeps.worker import DriverLink
from orchestrator.jobs.train import Trial, train_trial
from orchestrator.runs.result import RunResult
from orchestrator.runtime.devices import runtime
from orchestrator.runtime.devices.discovery import NO_GPU_MASK
from orchestrator.runtime.devices.quiet import import_tensorflow
from orchestrator.runtime.devices.session import accept_assignment
from orchestrator.store.tracking.store import ServerUnavailable
from orchestrator.terminal import warn

RETRY_EVERY_S = 5.0


@dataclass(frozen=True)
class TrialRequest:
    config: Config
    parent: str
    number: int
    name: str
    overrides: Sequence[str]
    code: Path
    member_round: MemberRound | None = None  # for a member of a population


def warm_up(
    working_folder: Path,
    variables: Mapping[str, str],
    trains_here: bool,
    may_choose: bool,
    kernels: str | None,
) -> None:
    """`may_choose` says that the driver, and not the user, has set the variables that choose kernels."""
    import ray

    os.chdir(working_folder)
    os.environ.update(variables)
    gpu_ids = [str(gpu) for gpu in ray.get_gpu_ids()]
    if not gpu_ids:
        os.environ.update(NO_GPU_MASK)  # Ray leaves every GPU in sight of a worker that asked for none
    accept_assignment(gpu_ids)
    runtime.state.owns_onednn_switch, runtime.state.assigned_kernels = may_choose, kernels
    if trains_here:  # a script gets a process of its own
        runtime.choose_kernels(kernels)
        import_tensorflow()
        import_mlflow()


def run_trial(request: TrialRequest, link: DriverLink) -> RunResult | Waiting | OtherKernels:
    """Train one trial. While the tracking server is unavailable it waits, until the driver stops it."""
    # A fold that was cut short would spoil the mean and the average of the others.
    time_up = None if request.config.data.folds else link.time_up
    trial = Trial(request.parent, str(request.number), request.name, link.stop, time_up)
    has_warned = False
    while True:
        try:
            with code_root(request.code):
                if request.config.script.path:
                    # A script has a score only where it reports one, so that is where its time ends.
                    return run_script_trial(
                        request.config,
                        request.overrides,
                        trial,
                        lambda report: link.ask(report) or link.time_up.is_set(),
                    )
                inheritance = request.member_round and request.member_round.inheritance
                if other := other_kernels(request.config, trial, inheritance.folder if inheritance else None):
                    return other
                if request.member_round:
                    return train_member(
                        request.config, request.overrides, trial, link.ask, request.member_round
                    )
                return train_trial(request.config, request.overrides, trial, link.ask)
        except ServerUnavailable as error:
            if not has_warned:
                warn(f"{str(error).splitlines()[0]} Trials wait for it; Ctrl-C stops the sweep.")
            has_warned = True
        if link.stop.wait(RETRY_EVERY_S):
            raise Stopped
