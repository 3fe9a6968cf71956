"""What each kind of search asks of a sweep's plan."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from orchestrator.config.schema import Config
from orchestrator.errors import UserError
from orchestrator.jobs.folds import trains_all_folds
from orchestrator.jobs.sweeps.rounds import check_population, pinned_overrides
from orchestrator.jobs.sweeps.space import Space


@dataclass(frozen=True)
class SearchKind:
    default_trials: int = 20
    tries_all_up_to: float = 0  # by default, every config of a grid up to this size
    has_rounds: bool = False  # so it cannot take more trials or values once it has started
    # Raises `UserError` for a space, the configs that show each of its values, and the number of trials.
    check: Callable[[Space, Sequence[Config], int], None] = lambda space, configs, size: None
    pinned_overrides: Callable[[Config], list[str]] = lambda config: []


def _check_asha(_space: Space, configs: Sequence[Config], _size: int) -> None:
    if any(map(trains_all_folds, configs)):
        raise UserError(
            "search=asha prunes at evaluations, and the mean of data.folds is known only at the end.\n"
            "Use search=tpe, random or grid."
        )


KINDS = {
    "grid": SearchKind(tries_all_up_to=math.inf),
    "random": SearchKind(),
    "tpe": SearchKind(),
    "asha": SearchKind(tries_all_up_to=1000, check=_check_asha),
    "pbt": SearchKind(8, has_rounds=True, check=check_population, pinned_overrides=pinned_overrides),
}
