"""The choices outside the config that change a run's bits or its curve. They are kept on resume."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from orchestrator.compat import features
from orchestrator.engine.sharding.team import Team
from orchestrator.files import write_versioned
from orchestrator.runs.provenance import library_versions
from orchestrator.runtime.devices.device import Device
from orchestrator.runtime.devices.process_state import state
from orchestrator.runtime.devices.runtime import hardware, kernels_in_use
from orchestrator.store import migrations
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.recorder import Recorder
from orchestrator.terminal import warn

if TYPE_CHECKING:
    from orchestrator.engine.stepper import StepPlan

FILE = "numerics.json"


@dataclass(frozen=True)
class Numerics:
    hardware: str
    replicas: int  # the parts whose sum depends on their number, so a run with shards has one
    threads: int
    jit: bool
    micro_batches: int
    libraries: str
    log_every: int
    kernels: str
    ordered_sums: bool
    skips_rows: bool
    deterministic: bool  # false on a GPU without op determinism

    @classmethod
    def of(cls, device: Device, plan: "StepPlan", log_every: int, team: Team | None = None) -> Self:
        from orchestrator.compat.tensorflow_devices import is_deterministic

        machines = {hardware(device.cards)}
        if team:
            machines.update(team.hardware)
        replicas = 1
        if team and not team.adds_in_order:
            replicas = team.size
        elif device.strategy:
            replicas = device.strategy.num_replicas_in_sync
        versions = [f"{name} {library_versions()[name]}" for name in ("tensorflow", "keras")]
        return cls(
            hardware=" and ".join(sorted(machines)),
            replicas=replicas,
            threads=device.threads,
            jit=plan.xla,
            micro_batches=plan.micro_batches,
            libraries=", ".join([*versions, *features.missing_arithmetic()]),
            log_every=log_every,
            kernels=kernels_in_use(),
            ordered_sums=state.arithmetic.ordered_sums,
            skips_rows=state.arithmetic.skips_rows,
            deterministic=not device.cards or is_deterministic(),
        )

    @classmethod
    def read(cls, files: Path) -> Self | None:
        if not (files / FILE).exists():
            return None
        return cls(**migrations.NUMERICS.read(files / FILE))

    def record(
        self,
        recorder: Recorder,
        earlier: "Numerics | None",
        step: int,
        noted: Sequence[str] = (),
        is_resumed: bool = True,
    ) -> None:
        """Store these for a run that goes on from `step`, and warn if they give other bits than `earlier`."""
        if step and earlier and (causes := "; ".join(self.why_inexact(earlier, is_resumed))):
            warn(f"{recorder.name} goes on, but is no longer bit-exact: {causes}.")
            recorder.set_tags({tags.NOT_BIT_EXACT: f"from step {step}: {'; '.join([*noted, causes])}"})
        self.store(recorder, earlier)

    def why_inexact(self, earlier: "Numerics", is_resumed: bool = True) -> list[str]:
        """Return the reasons why a run that began with `earlier` may end with other bits under these."""
        causes = []
        for name, now in dataclasses.asdict(self).items():
            then = getattr(earlier, name)
            if now != then and name not in ("log_every", "deterministic"):
                causes.append(f"{name} was {then} and is {now}")
        if is_resumed and not (self.deterministic and earlier.deterministic):
            causes.append("a GPU repeats its bits only with device.deterministic=true from the first step on")
        return causes

    def store(self, recorder: Recorder, earlier: "Numerics | None") -> None:
        if self != earlier:
            write_versioned(recorder.files / FILE, migrations.NUMERICS.version, dataclasses.asdict(self))
        recorder.set_tags(
            {
                tags.THREADS: self.threads,
                tags.JIT: json.dumps(self.jit),
                tags.MICRO_BATCHES: self.micro_batches,
            }
        )


def why_unknown(files: Path, run_tags: Mapping[str, Any]) -> list[str]:
    """Return why a resume cannot be called exact, if the run has trained and its numerics are missing."""
    if (files / FILE).exists():
        return []
    # A fork saves its parent's state before it has numerics of its own.
    first_step = int(run_tags.get(tags.FORKED_AT, 0))
    for checkpoint in files.rglob("checkpoints/step-*.npz"):
        step = checkpoint.stem.removeprefix("step-")
        if step.isdecimal() and int(step) > first_step:
            return [f"its {FILE} is missing, so its threads, kernels and use of XLA may have differed"]
    return []
