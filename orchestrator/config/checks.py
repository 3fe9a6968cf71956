"""What the settings dataclasses use to mark and check their fields."""

import dataclasses
from collections.abc import Collection
from typing import Any

from orchestrator.errors import UserError, did_you_mean

INCIDENTAL = "incidental"
PATH = "path"


def incidental(default: Any) -> Any:
    """A field outside a run's identity: a label, a placement or an interval. It may change on resume."""
    return dataclasses.field(default=default, metadata={INCIDENTAL: True})


def path_field() -> Any:
    """A path or an address. It is taken as typed, `~` is expanded, and it is outside a run's identity."""
    return dataclasses.field(default=None, metadata={INCIDENTAL: True, PATH: True})


def require(holds: bool, key: str, value: object, rule: str) -> None:
    if not holds:
        raise UserError(f"{key}={value} is not possible: it must be {rule}.")


def require_at_least(key: str, value: float | None, lowest: float) -> None:
    require(value is None or value >= lowest, key, value, f"at least {lowest}")


def require_choice(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UserError(f"{key}={value} is not a known value. {did_you_mean(value, choices)}")
