"""The choices outside the config that change a run's bits or its curve. They are kept on resume."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from orchestrator.config.schema import Config
from orchestrator.devices.revision import FIRST, LATEST, ORDERED_SUMS, revision_in_force
from orchestrator.devices.runtime import hardware, kernels_in_use, state
from orchestrator.devices.session import Device
from orchestrator.diagnostics.graph import has_unordered_sums
from orchestrator.files import read_versioned, write_versioned
from orchestrator.run.provenance import library_versions
from orchestrator.terminal import warn
from orchestrator.tracking import tags
from orchestrator.tracking.recorder import Recorder
from orchestrator.training.distributed.team import Team
from orchestrator.workers.session import Workers, use_workers

if TYPE_CHECKING:
    from orchestrator.training.stepper import StepPlan

FILE = "numerics.json"
FORMAT = 3


@dataclass(frozen=True)
class Numerics:
    hardware: str
    replicas: int
    threads: int
    jit: bool
    micro_batches: int
    libraries: str
    log_every: int
    kernels: str = "unrecorded"  # by format 1
    revision: int = FIRST  # before format 3

    @classmethod
    def of(cls, device: Device, plan: "StepPlan", log_every: int, team: Team | None = None) -> Self:
        """`replicas` counts the parts whose sum depends on their number, so a run with shards has one."""
        replicas = device.strategy.num_replicas_in_sync if device.strategy else 1
        return cls(
            hardware=" and ".join(sorted({hardware(device.cards), *(team.hardware if team else ())})),
            replicas=team.size if team and not team.adds_in_order else replicas,
            threads=device.threads,
            jit=plan.xla,
            micro_batches=plan.micro_batches,
            libraries=", ".join(f"{name} {library_versions()[name]}" for name in ("tensorflow", "keras")),
            log_every=log_every,
            kernels=kernels_in_use(),
            revision=state.revision,
        )

    @classmethod
    def read(cls, files: Path) -> Self | None:
        return cls(**read_versioned(files / FILE, FORMAT)) if (files / FILE).exists() else None

    def record(self, recorder: Recorder, earlier: "Numerics | None", step: int) -> None:
        """Store these for a run that goes on from `step`, and warn if they give other bits than `earlier`."""
        now, then = dataclasses.asdict(self), dataclasses.asdict(earlier or self)
        changed = [name for name in now if name != "log_every" and now[name] != then[name]]
        if step and changed:
            changes = "; ".join(f"{name} was {then[name]} and is {now[name]}" for name in changed)
            warn(f"{recorder.name} goes on, but is no longer bit-exact: {changes}.")
            recorder.set_tags({tags.NOT_BIT_EXACT: f"from step {step}: {changes}"})
        if self != earlier:
            write_versioned(recorder.files / FILE, FORMAT, now)
        recorder.set_tags(
            {
                tags.THREADS: self.threads,
                tags.JIT: json.dumps(self.jit),
                tags.MICRO_BATCHES: self.micro_batches,
            }
        )


@contextlib.contextmanager
def workers_with_numerics(config: Config, recorded: Numerics | None) -> Iterator[Workers]:
    """Take the device and the team, with the threads and the revision that a resumed run recorded.

    The latest revision is for a single CPU device, which is where it is quicker.
    """
    is_single = config.device.workers == config.device.cpu_replicas == 1 and not config.trainer.shards
    revision = recorded.revision if recorded else LATEST if config.trainer.fast_paths and is_single else FIRST
    state.may_overlap = is_single and revision >= ORDERED_SUMS
    try:
        with use_workers(config, recorded.threads if recorded else None) as (device, team):
            if device.cards:
                state.may_overlap, revision = False, recorded.revision if recorded else FIRST
            if state.overlaps:  # perhaps since an earlier run of this process
                revision = max(revision, ORDERED_SUMS)
            with revision_in_force(revision):
                yield device, team
    finally:
        state.may_overlap = False


def point_out_unordered_sums(step: Any) -> None:
    if state.overlaps and has_unordered_sums(step):
        warn(
            "the step has a saved graph that adds in no fixed order (AddN), so this run cannot be repeated "
            "or resumed bit for bit.\nWith trainer.fast_paths=false it can."
        )
