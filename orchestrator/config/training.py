"""Settings under `trainer.`, `schedule.`, `checkpoint.` and `tracking.`"""

from dataclasses import dataclass, field
from typing import Any

from orchestrator.config.checks import (
    incidental,
    path_field,
    require,
    require_at_least,
    require_choice,
    require_positive,
)


@dataclass
class TrainerSettings:
    epochs: int | None = 10
    max_steps: int | None = None
    batch_size: int = 32
    eval_every: int | None = None
    patience: int | None = None
    monitor: str | None = None
    direction: str | None = None
    max_minutes: float | None = incidental(None)
    freeze: list[str] = field(default_factory=list)
    history: list[Any] | None = None
    precision: str = "float32"
    fast_paths: bool = True
    shards: int | None = None
    accumulate: int | None = incidental(None)
    jit: bool | str = incidental("auto")
    log_every: int | None = incidental(None)
    profile_steps: list[int] | None = incidental(None)
    postmortem_seconds: float = incidental(60.0)

    def __post_init__(self) -> None:
        for key in ("epochs", "max_steps", "batch_size", "eval_every", "patience", "accumulate", "log_every"):
            require_at_least(f"trainer.{key}", getattr(self, key), 1)
        require_choice("trainer.direction", self.direction or "max", ("min", "max"))
        is_of_training = not (self.monitor or "").startswith(("test/", "time/", "throughput/", "system/"))
        require(is_of_training, "trainer.monitor", self.monitor, "a val/ or train/ metric, or one of a hook")
        require_positive("trainer.max_minutes", self.max_minutes)
        has_an_end = bool(self.epochs or self.max_steps)
        require(has_an_end, "trainer.epochs", "null", "set unless trainer.max_steps is")
        require_at_least("trainer.shards", self.shards, 1)
        require_at_least("trainer.postmortem_seconds", self.postmortem_seconds, 0)
        fits_batch = (self.accumulate or 1) <= self.batch_size
        require(fits_batch, "trainer.accumulate", self.accumulate, "at most trainer.batch_size")
        require_choice("trainer.precision", self.precision, ("float32", "mixed_float16", "mixed_bfloat16"))
        jit = str(self.jit).lower()
        require_choice("trainer.jit", jit, ("auto", "true", "false"))
        self.jit = jit
        if jit != "auto":
            self.jit = jit == "true"
        if (steps := self.profile_steps) is not None:
            is_span = len(steps) == 2 and 0 <= steps[0] < steps[1]
            require(is_span, "trainer.profile_steps", steps, "two rising steps, as in [100,120]")

    def total_steps(self, steps_per_epoch: int) -> int:
        return min(filter(None, (self.max_steps, (self.epochs or 0) * steps_per_epoch)))

    def evaluation_interval(self, steps_per_epoch: int) -> int:
        return self.eval_every or steps_per_epoch


@dataclass
class ScheduleSettings:
    kind: str = "constant"
    warmup_steps: int = 0
    warmup_fraction: float = 0.0
    floor: float = 0.0
    factor: float = 0.5
    patience: int = 2

    def __post_init__(self) -> None:
        require_choice("schedule.kind", self.kind, ("constant", "cosine", "plateau"))
        require_at_least("schedule.warmup_steps", self.warmup_steps, 0)
        share = self.warmup_fraction
        require(0 <= share < 1, "schedule.warmup_fraction", share, "at least 0 and under 1")
        require(not (share and self.warmup_steps), "schedule.warmup_fraction", share, "0 with warmup_steps")
        require_at_least("schedule.patience", self.patience, 1)
        require(0 <= self.floor <= 1, "schedule.floor", self.floor, "between 0 and 1")
        require(0 < self.factor < 1, "schedule.factor", self.factor, "above 0 and under 1")

    def warmup(self, total_steps: int) -> int:
        """Return the steps of warm-up in a run of this length."""
        return self.warmup_steps or round(self.warmup_fraction * total_steps)


@dataclass
class CheckpointSettings:
    every_steps: int | None = incidental(None)
    every_seconds: float | None = incidental(30.0)
    keep: int = incidental(3)

    def __post_init__(self) -> None:
        require_at_least("checkpoint.every_steps", self.every_steps, 1)
        require_at_least("checkpoint.every_seconds", self.every_seconds, 0)
        require_at_least("checkpoint.keep", self.keep, 1)


@dataclass
class TrackingSettings:
    uri: str | None = path_field()
