"""Settings under `device.` and `ray.`: where work runs. None of them is part of a run's identity."""

from dataclasses import dataclass

from orchestrator.config.checks import incidental, require_at_least, require_choice


@dataclass
class DeviceSettings:
    kind: str = incidental("auto")
    gpus: float | None = incidental(None)
    threads: int | None = incidental(None)
    select: str | None = incidental(None)

    def __post_init__(self) -> None:
        require_choice("device.kind", self.kind, ("auto", "cpu", "gpu", "multi_gpu"))
        require_at_least("device.threads", self.threads, 1)


@dataclass
class RaySettings:
    address: str | None = incidental(None)
