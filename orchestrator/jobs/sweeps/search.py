"""Which config comes next, and which trial stops early."""

import itertools
import math
from collections.abc import Collection, Sequence

from orchestrator.config.placement import SearchSettings
from orchestrator.engine.objective import Objective
from orchestrator.errors import UserError
from orchestrator.jobs.sweeps.space import MOST_VALUES, Choices, Space
from orchestrator.jobs.sweeps.trials import Search, TrialRecord
from orchestrator.reports.summary import is_known_only_at_the_end

# Up to this size every config is checked before the start, and not only every value.
LARGEST_CHECKED_GRID = 200
_DEFAULT_TRIALS = 20
_DEFAULT_MEMBERS = 8
# By default, these searches try every config of a grid up to this size.
_TRIES_ALL_UP_TO = {"grid": math.inf, "asha": 1000}


class Grid(Search):
    def __init__(self, space: Space, history: Sequence[TrialRecord]) -> None:
        tried = {frozenset(trial.choices.items()) for trial in history}
        self._untried = (choices for choices in space.corners() if frozenset(choices.items()) not in tried)

    def propose(self, number: int) -> Choices | None:
        return next(self._untried, None)


def open_search(
    settings: SearchSettings,
    space: Space,
    history: Sequence[TrialRecord],
    objective: Objective | None,
    has_folds: bool = False,
) -> Search:
    if settings.kind == "grid":
        return Grid(space, history)
    from orchestrator.jobs.sweeps.study import Study  # imported here, so that a grid does not wait for Optuna

    return Study(settings, space, history, objective, has_folds)


def planned_trials(settings: SearchSettings, space: Space, history: Sequence[TrialRecord] = ()) -> int:
    """Return how many trials the sweep will have in the end, or a population at its start."""
    if settings.compares_evaluations and is_known_only_at_the_end(settings.metric):
        raise UserError(
            f"search={settings.kind} prunes at evaluations, which do not give {settings.metric}.\n"
            "Use a val/ metric."
        )
    default = _DEFAULT_MEMBERS if settings.kind == "pbt" else _DEFAULT_TRIALS
    if space.size is None:
        if settings.kind == "grid":
            key = next(key for key, axis in space.axes.items() if axis.bounds)
            raise UserError(
                f"A grid cannot try every value in the interval of {key}.\n"
                "Add search=random, tpe or asha, or list the values, as in a,b,c or range(start,stop,step)."
            )
        return max(settings.trials or default, len(history))
    if settings.kind == "grid" and space.size > MOST_VALUES:
        raise UserError(
            f"The grid has {space.size:,} configs.\nSample it with search=random search.trials=N."
        )
    listed = {key: set(axis.values) for key, axis in space.axes.items()}
    outside = sum(any(trial.choices.get(key) not in listed[key] for key in listed) for trial in history)
    whole = space.size + outside
    if whole <= _TRIES_ALL_UP_TO.get(settings.kind, 0):
        default = whole
    return max(min(settings.trials or default, whole), len(history))


def configs_to_check(settings: SearchSettings, space: Space, data_keys: Collection[str]) -> list[Choices]:
    """Return all of a small grid, and each value once of a sampled space or a large grid.

    A large grid adds every combination of `data_keys`, since its data is all prepared and identified first.
    """
    if settings.kind != "grid":
        return list(space.each_value())
    planned = list(itertools.islice(space.corners(), settings.trials))
    if len(planned) <= LARGEST_CHECKED_GRID:
        return planned
    seen: set[tuple] = set()
    chosen = []
    for choices in planned:
        news = {
            tuple(choices[key] for key in data_keys),
            *((key, value) for key, value in choices.items() if not _is_inside_long_range(space, key, value)),
        }
        if not news <= seen:
            seen |= news
            chosen.append(choices)
    return chosen


def _is_inside_long_range(space: Space, key: str, value: str) -> bool:
    axis = space.axes[key]
    is_long = axis.ordered and len(axis.values) > LARGEST_CHECKED_GRID
    return is_long and value not in (axis.values[0], axis.values[-1])
