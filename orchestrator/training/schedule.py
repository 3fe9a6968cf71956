"""The share of the learning rate that each step uses."""

import numpy as np

from orchestrator.config.training import ScheduleSettings
from orchestrator.training.progress import Progress


def rate_factors(settings: ScheduleSettings, progress: Progress, first_step: int, count: int) -> np.ndarray:
    steps = np.arange(first_step, first_step + count, dtype=np.float64)
    factors = np.minimum(1.0, (steps + 1) / max(settings.warmup_steps, 1)) * progress.plateau_scale
    if settings.kind == "cosine":
        falling_steps = max(progress.total_steps - settings.warmup_steps, 1)
        done = np.clip((steps - settings.warmup_steps) / falling_steps, 0, 1)
        factors *= settings.floor + (1 - settings.floor) * (1 + np.cos(np.pi * done)) / 2
    return factors


def lower_on_plateau(settings: ScheduleSettings, progress: Progress) -> None:
    if settings.kind != "plateau":
        return
    if progress.step <= settings.warmup_steps:
        progress.plateau_wait = 0
    elif progress.plateau_wait >= settings.patience:
        progress.plateau_scale = max(progress.plateau_scale * settings.factor, settings.floor)
        progress.plateau_wait = 0
