"""The choices outside the config that change a run's bits or its curve. They are kept on resume."""

import dataclasses
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from orchestrator.devices.kernels import kernels_in_use, vector_units
from orchestrator.devices.session import Device
from orchestrator.files import read_versioned, write_versioned
from orchestrator.run.provenance import library_versions

FILE = "numerics.json"
FORMAT = 2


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

    @classmethod
    def of(cls, device: Device, jit: bool, micro_batches: int, log_every: int) -> Self:
        processor = " ".join([platform.machine(), *vector_units()])
        return cls(
            hardware=", ".join(card.name for card in device.cards) or processor,
            replicas=device.strategy.num_replicas_in_sync,
            threads=device.threads,
            jit=jit,
            micro_batches=micro_batches,
            libraries=", ".join(f"{name} {library_versions()[name]}" for name in ("tensorflow", "keras")),
            log_every=log_every,
            kernels=kernels_in_use(),
        )

    @classmethod
    def read(cls, files: Path) -> Self | None:
        return cls(**read_versioned(files / FILE, FORMAT)) if (files / FILE).exists() else None

    def write(self, files: Path) -> None:
        write_versioned(files / FILE, FORMAT, dataclasses.asdict(self))

    def changes_since(self, earlier: "Numerics") -> str:
        """Those that change the weights."""
        now, then = dataclasses.asdict(self), dataclasses.asdict(earlier)
        return "; ".join(
            f"{name} was {then[name]} and is {now[name]}"
            for name in now
            if name != "log_every" and now[name] != then[name]
        )
