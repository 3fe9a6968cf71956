"""The rules of population-based training: when rounds end, who is replaced, and with which values.

Each is a function of the settings and of recorded scores, so a continued sweep decides as it did before.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.config.history import require_changeable
from orchestrator.config.placement import SearchSettings
from orchestrator.config.schema import Config, as_dict, flatten
from orchestrator.engine.objective import Objective
from orchestrator.errors import UserError
from orchestrator.jobs.sweeps.space import Choices, SearchAxis, Space
from orchestrator.jobs.sweeps.trials import TrialRecord
from orchestrator.terminal import count
from orchestrator.workloads.features import FOLDS, POPULATION, Feature, refusal
from orchestrator.workloads.registry import workload_of

DEFAULT_ROUNDS = 10
_MOST_DRAWS = 16
# The values that a member has had go into a param and a tag, which MLflow cuts at 6000 and 8000 characters.
_LONGEST_HISTORY = 5000
# These are near 1, and what counts is their distance from it.
_DECAYS = ("optimizer.momentum", "optimizer.beta_1", "optimizer.beta_2", "optimizer.rho")


@dataclass(frozen=True)
class Replacement:
    worse: TrialRecord
    better: TrialRecord
    choices: Choices  # of the member that takes the worse one's place


def pinned_overrides(config: Config) -> list[str]:
    """Fix the threads, which would follow from how many members run at once, and XLA, from a timing."""
    overrides = []
    if not config.device.threads:
        overrides.append("device.threads=1")
    if config.trainer.jit == "auto":
        overrides.append("trainer.jit=false")
    return overrides


def check_population(space: Space, configs: Sequence[Config], size: int) -> None:
    """Refuse what a population cannot train. `configs` hold each listed value and each interval's ends."""
    first = configs[0]
    workload_of(first).support.require(Feature.POPULATION)
    if first.data.folds:
        raise refusal(FOLDS, Feature.POPULATION)
    asked = {
        Feature.WORKERS: first.device.workers > 1,
        Feature.HISTORY: first.trainer.history,
        Feature.RUN_TIME: first.trainer.max_minutes,
        Feature.SWEEP_TIME: first.search.max_minutes,
    }
    for feature, is_asked in asked.items():
        if is_asked:
            raise refusal(POPULATION, feature)
    if not space.axes:
        raise UserError(
            "search=pbt has nothing to vary.\nAdd 'optimizer.learning_rate=tag(log,interval(1e-4,1e-1))'."
        )
    for key, axis in space.axes.items():
        # No draw and no factor reaches the very end of an interval that starts at 0.
        listed = [flatten(as_dict(config)).get(key) for config in configs] if axis.values else []
        require_changeable(first, key, listed)
        if axis.integer:
            raise UserError(f"{key} takes fractions.\nLeave int(...) out of its interval.")
    if size < 2:
        raise UserError("search=pbt needs at least two members.\nRaise search.trials, or list more values.")
    most = _LONGEST_HISTORY // (24 + sum(len(key) + 17 for key in space.axes))
    if (first.search.rounds or 0) > most:
        raise UserError(
            f"MLflow has no room for a member's values in over {most} rounds.\nLower search.rounds."
        )


def round_ends(rounds: int | None, total_steps: int, eval_every: int) -> list[int]:
    """Return the last step of each round. All are evaluations, as evenly apart as those allow."""
    evaluations = math.ceil(total_steps / eval_every)
    if evaluations < (rounds or 2):
        closer = max(1, total_steps // (rounds or DEFAULT_ROUNDS))
        raise UserError(
            f"Each round ends at an evaluation, and these runs have {count(evaluations, 'evaluation')} for "
            f"{rounds or 'at least 2'} rounds.\n"
            f"Pass trainer.eval_every={closer}, or train for longer."
        )
    rounds = rounds or min(DEFAULT_ROUNDS, evaluations)
    return [
        min(eval_every * (evaluations * number // rounds), total_steps) for number in range(1, rounds + 1)
    ]


def replaced_each_round(settings: SearchSettings, size: int) -> int:
    return max(1, int(settings.replace * size + 1e-9))


def standing(members: Sequence[TrialRecord], step: int, objective: Objective) -> list[TrialRecord]:
    """Return those that paused at `step` with a score, the best first. A tie goes to the older."""
    ranking = [one for one in members if one.paused_at >= step and step in dict(one.evaluations)]
    return sorted(ranking, key=lambda one: (-objective.gain(dict(one.evaluations)[step]), one.number))


def replacements(
    settings: SearchSettings,
    space: Space,
    members: Sequence[TrialRecord],
    ranking: list[TrialRecord],
    step: int,
    diverged: Sequence[Choices] = (),
) -> list[Replacement]:
    """Replace the worst of `ranking`, the `standing` at `step`, and all members that are not in it."""
    share = replaced_each_round(settings, len(members))
    kept = ranking[: len(members) - share]
    leaving = sorted((one for one in members if one not in kept), key=lambda one: one.number)
    found: list[Replacement] = []
    for worse in leaving:
        # Only `random()` gives the same numbers in every release of Python.
        draw = random.Random(f"{settings.seed} {step} {worse.number}").random
        better = kept[int(draw() * min(share, len(kept)))]
        # The same checkpoint with the same values would be the same run.
        avoided = [*diverged, better.choices, *(other.choices for other in found if other.better is better)]
        for _ in range(_MOST_DRAWS):
            choices = {
                key: perturbed(key, space.axes[key], better.choices[key], settings.factor, draw() < 0.5)
                for key in sorted(space.axes)
            }
            if choices not in avoided:
                break
        found.append(Replacement(worse, better, {key: choices[key] for key in space.axes}))
    return found


def perturbed(key: str, axis: SearchAxis, text: str, factor: float, upward: bool) -> str:
    """Return the next listed value, or this one times or over `factor`. At an end it turns back."""
    moved = _moved(key, axis, text, factor, upward)
    if float(moved) == float(text):
        return _moved(key, axis, text, factor, not upward)
    return moved


def _moved(key: str, axis: SearchAxis, text: str, factor: float, upward: bool) -> str:
    if not axis.bounds:
        values = sorted(axis.values, key=float, reverse=not upward)
        return values[min(values.index(text) + 1, len(values) - 1)]
    if not upward:
        factor = 1 / factor
    value = float(text) * factor
    if key in _DECAYS:
        value = 1 - (1 - float(text)) / factor
    return axis.text_within(value) if value > 0 else text
