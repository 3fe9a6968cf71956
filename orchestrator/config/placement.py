"""Settings under `device.`, `ray.` and `search.`: where work runs. None is part of a run's identity."""

import math
from dataclasses import dataclass

from orchestrator.config.checks import incidental, require, require_at_least, require_choice, require_positive


@dataclass
class DeviceSettings:
    kind: str = incidental("auto")
    gpus: float | None = incidental(None)
    threads: int | None = incidental(None)
    select: str | None = incidental(None)
    deterministic: bool = incidental(False)
    cpu_replicas: int = incidental(1)
    workers: int = incidental(1)

    def __post_init__(self) -> None:
        require_choice("device.kind", self.kind, ("auto", "cpu", "gpu", "multi_gpu"))
        require_at_least("device.threads", self.threads, 1)
        require_at_least("device.cpu_replicas", self.cpu_replicas, 1)
        if self.kind != "cpu":
            require(self.cpu_replicas == 1, "device.cpu_replicas", self.cpu_replicas, "1 unless device=cpu")
        require_at_least("device.workers", self.workers, 1)
        if self.workers > 1:
            has_one_device = self.has_one_device and self.gpus in (None, 0, 1)
            require(
                has_one_device, "device.workers", self.workers, "1 unless each has one whole GPU, or none"
            )
        if self.gpus is None:
            return
        share = 0.01 <= self.gpus < 1
        whole = self.gpus >= 0 and float(self.gpus).is_integer()
        require(share or whole, "device.gpus", self.gpus, "a whole number, or a share of one GPU from 0.01")
        if self.kind == "multi_gpu":
            require(self.gpus >= 2, "device.gpus", self.gpus, "at least 2 with device=multi_gpu")
        else:
            require(self.gpus <= 1, "device.gpus", self.gpus, "at most 1 unless device=multi_gpu")
        require(self.gpus > 0 or self.kind != "gpu", "device.gpus", self.gpus, "above 0 with device=gpu")

    @property
    def has_one_device(self) -> bool:
        return self.kind != "multi_gpu" and self.cpu_replicas == 1

    @property
    def needs_gpu(self) -> bool:
        """Whether the CPU would be the wrong device, and not merely a slower one."""
        asked_for_one = self.kind != "auto" or bool(self.gpus) or self.select is not None
        return self.may_use_gpu and asked_for_one

    @property
    def may_use_gpu(self) -> bool:
        return self.kind != "cpu" and self.gpus != 0


@dataclass
class RaySettings:
    address: str | None = incidental(None)


@dataclass
class SearchSettings:
    kind: str = incidental("grid")
    trials: int | None = incidental(None)
    parallel: int | None = incidental(None)
    max_minutes: float | None = incidental(None)
    metric: str | None = incidental(None)
    direction: str | None = incidental(None)
    seed: int = incidental(0)
    grace: int = incidental(1)
    reduction: int = incidental(4)
    rounds: int | None = incidental(None)
    replace: float = incidental(0.25)
    factor: float = incidental(1.25)
    retries: int = incidental(3)
    retry_failed: bool = incidental(False)

    def __post_init__(self) -> None:
        require_choice("search.kind", self.kind, ("grid", "random", "tpe", "asha", "pbt"))
        require_choice("search.direction", self.direction or "max", ("min", "max"))
        require_positive("search.max_minutes", self.max_minutes)
        require(0 < self.replace <= 0.5, "search.replace", self.replace, "above 0 and at most 0.5")
        require(1 < self.factor < math.inf, "search.factor", self.factor, "above 1")
        lowest = {
            "rounds": 2,
            "trials": 1,
            "parallel": 1,
            "seed": 0,
            "grace": 1,
            "reduction": 2,
            "retries": 0,
        }
        for key, value in lowest.items():
            require_at_least(f"search.{key}", getattr(self, key), value)

    @property
    def compares_evaluations(self) -> bool:
        """Whether trials are judged while they train."""
        return self.kind in ("asha", "pbt")
