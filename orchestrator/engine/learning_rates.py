"""Each step's learning rates. They are computed on the host, so a schedule needs no state in the graph."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from orchestrator.compat.keras import rate_variable
from orchestrator.config.training import ScheduleSettings
from orchestrator.engine.progress import Progress

CONFIGURED_RATES = "configured_rates"  # what the config gave when the user's code last assigned a rate


class LearningRates:
    """Scales the rate of each optimizer, but for one that has a Keras schedule of its own."""

    def __init__(
        self, optimizers: Iterable[keras.Optimizer], schedule: ScheduleSettings | None = None
    ) -> None:
        self.variables = [rate for rate in map(rate_variable, optimizers) if rate is not None]
        self._schedule = schedule or ScheduleSettings()
        # Read before a checkpoint overwrites them with rates that the schedule has scaled.
        self._base_rates = self.current()

    def at(self, progress: Progress, first_step: int, count: int) -> np.ndarray:
        """Return a row for each of `count` steps, with a column for each of `variables`."""
        return np.outer(self._factors(progress, first_step, count), self._bases(progress))

    def assign(self, rates: Any) -> None:
        """Set the variables to one such row. This is traced."""
        for index, variable in enumerate(self.variables):
            variable.assign(rates[index])

    def current(self) -> list[float]:
        """Return what the variables hold."""
        return [float(rate.numpy()) for rate in self.variables]

    def adopt_changes(self, before: list[float], progress: Progress) -> None:
        """Go on from the rates that the user's code has assigned. The schedule scales them from here on."""
        now = self.current()
        if now == before:
            return
        (factor,) = self._factors(progress, progress.step, 1)
        rates = zip(self._bases(progress), before, now, strict=True)
        progress.base_rates = [base if new == old else new / (factor or 1) for base, old, new in rates]
        progress.callback_states[CONFIGURED_RATES] = self._base_rates

    def last(self, progress: Progress) -> np.ndarray:
        """Return the rates of the step that has just run."""
        return self.at(progress, progress.step - 1, 1)[0]

    def lower_on_plateau(self, progress: Progress) -> None:
        schedule = self._schedule
        if schedule.kind != "plateau":
            return
        if progress.step <= schedule.warmup(progress.total_steps):
            progress.plateau_wait = 0
        elif progress.plateau_wait >= schedule.patience:
            progress.plateau_scale = max(progress.plateau_scale * schedule.factor, schedule.floor)
            progress.plateau_wait = 0

    def _bases(self, progress: Progress) -> list[float]:
        """Return the rates that the schedule scales."""
        if not progress.base_rates:
            return self._base_rates
        configured = progress.callback_states.get(CONFIGURED_RATES, self._base_rates)
        return list(map(_rescaled, progress.base_rates, configured, self._base_rates))

    def _factors(self, progress: Progress, first_step: int, count: int) -> np.ndarray:
        schedule = self._schedule
        steps = np.arange(first_step, first_step + count, dtype=np.float64)
        warmup = schedule.warmup(progress.total_steps)
        factors = np.minimum(1.0, (steps + 1) / max(warmup, 1)) * progress.plateau_scale
        if schedule.kind == "cosine":
            falling_steps = max(progress.total_steps - warmup, 1)
            done = np.clip((steps - warmup) / falling_steps, 0, 1)
            factors *= schedule.floor + (1 - schedule.floor) * (1 + np.cos(np.pi * done)) / 2
        return factors


def _rescaled(assigned: float, configured_then: float, configured_now: float) -> float:
    """Let a rate that the user's code has assigned follow a later change of the config's, in proportion."""
    if configured_now == configured_then:
        return assigned
    if not configured_then:
        return configured_now
    return assigned * configured_now / configured_then
