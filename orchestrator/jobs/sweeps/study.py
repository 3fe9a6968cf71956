"""Random search, TPE and ASHA, through Optuna.

The study lives in memory and is rebuilt from the trials' records. So there is one record of the sweep, which
no crash can leave at odds with a second, and the space may grow when the sweep is resumed.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from orchestrator.config.placement import SearchSettings
from orchestrator.engine.objective import Objective
from orchestrator.jobs.sweeps.space import Choices, SearchAxis, Space
from orchestrator.jobs.sweeps.trials import Search, TrialRecord

# A sampler may repeat a config. Ask it again, then draw at random, then take the grid's next.
MODEL_TRIES = 3
ALL_TRIES = 30


class Study(Search):
    """With `has_folds`, a trial's evaluations are the means of its first fold, its first two, and so on."""

    learns = True

    def __init__(
        self,
        settings: SearchSettings,
        space: Space,
        history: Sequence[TrialRecord],
        objective: Objective | None,
        has_folds: bool,
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._settings = settings
        self._space = space
        self._reports_means = has_folds and settings.kind == "asha"
        self._distributions = {key: _distribution(axis) for key, axis in space.axes.items()}
        self._study = optuna.create_study(direction="maximize", pruner=_pruner(settings))
        self._open: dict[int, optuna.Trial] = {}
        self._tried: set[frozenset[tuple[str, str]]] = set()
        for trial in history:
            self._replay(trial, objective)

    def propose(self, number: int) -> Choices | None:
        for attempt in range(ALL_TRIES):
            self._study.sampler = self._sampler(number, attempt)
            asked = self._study.ask(self._distributions)
            choices = {key: _as_text(axis, asked.params[key]) for key, axis in self._space.axes.items()}
            if self._is_new(choices):
                self._register(number, choices, asked)
                return choices
            self._study.tell(asked, state=TrialState.FAIL)
        untried = next(filter(self._is_new, self._space.corners()), None)
        if untried is not None:
            self._register(number, untried, self._ask_for(untried))
        return untried

    def score_of(self, evaluations: Sequence[tuple[int, float]], objective: Objective) -> float:
        if self._reports_means:
            return evaluations[-1][1]
        return super().score_of(evaluations, objective)

    def should_prune(self, trial: TrialRecord, objective: Objective) -> bool:
        return self._report(trial, len(trial.evaluations), objective)

    def note_end(self, trial: TrialRecord, objective: Objective | None) -> None:
        asked = self._open.pop(trial.number)
        if trial.state == "pruned":
            self._study.tell(asked, state=TrialState.PRUNED)
        elif trial.state == "finished" and objective and trial.score is not None:
            self._study.tell(asked, objective.gain(trial.score))
        else:
            # Reported as the worst possible score, so that TPE keeps away from what diverges.
            self._study.tell(asked, float("-inf"))

    def _report(self, trial: TrialRecord, count: int, objective: Objective) -> bool:
        """Compare the trial with the others at the same number of evaluations."""
        asked = self._open[trial.number]
        asked.report(objective.gain(self.score_of(trial.evaluations[:count], objective)), count)
        return bool(asked.should_prune())

    def _replay(self, trial: TrialRecord, objective: Objective | None) -> None:
        self._register(trial.number, trial.choices, self._ask_for(trial.choices))
        if objective and self._settings.kind == "asha":
            for count in range(1, len(trial.evaluations) + 1):
                self._report(trial, count, objective)
        if trial.ended:
            self.note_end(trial, objective)

    def _ask_for(self, choices: Choices) -> optuna.Trial:
        """Open a trial with these choices, but for values that the space no longer holds."""
        values = {key: _as_parameter(self._space.axes[key], text) for key, text in choices.items()}
        known = {key: value for key, value in values.items() if value is not None}
        self._study.enqueue_trial(known)
        return self._study.ask({key: self._distributions[key] for key in known})

    def _register(self, number: int, choices: Choices, asked: optuna.Trial) -> None:
        self._open[number] = asked
        self._tried.add(frozenset(choices.items()))

    def _is_new(self, choices: Choices) -> bool:
        return frozenset(choices.items()) not in self._tried

    def _sampler(self, number: int, attempt: int) -> optuna.samplers.BaseSampler:
        # Seeded anew for each trial, so that a resumed sweep draws what an uninterrupted one would.
        seed = zlib.crc32(f"{self._settings.seed} {number} {attempt}".encode())
        if self._settings.kind == "tpe" and attempt < MODEL_TRIES:
            return optuna.samplers.TPESampler(seed=seed)
        return optuna.samplers.RandomSampler(seed=seed)


def _pruner(settings: SearchSettings) -> optuna.pruners.BasePruner:
    if settings.kind != "asha":
        return optuna.pruners.NopPruner()
    return optuna.pruners.SuccessiveHalvingPruner(settings.grace, settings.reduction)


def _distribution(axis: SearchAxis) -> BaseDistribution:
    if axis.bounds:
        low, high = axis.bounds
        if axis.integer:
            return IntDistribution(int(low), int(high), log=axis.log)
        return FloatDistribution(low, high, log=axis.log)
    if axis.ordered:
        return IntDistribution(0, len(axis.values) - 1)
    return CategoricalDistribution(axis.values)


def _as_text(axis: SearchAxis, parameter: Any) -> str:
    if axis.bounds and not axis.integer:
        return axis.text_within(parameter)
    return axis.values[parameter] if axis.ordered else str(parameter)


def _as_parameter(axis: SearchAxis, text: str) -> Any:
    if not axis.bounds:
        if text not in axis.values:
            return None
        return axis.values.index(text) if axis.ordered else text
    try:
        number = int(text) if axis.integer else float(text)
    except ValueError:
        return None
    if not axis.bounds[0] <= number <= axis.bounds[1]:
        return None
    return number
