"""What the settings dataclasses use to mark and check their fields."""

import dataclasses
from collections.abc import Collection
from typing import Any

from orchestrator.errors import UserError, did_you_mean

INCIDENTAL = "incidental"
PATH = "path"


def incidental(default: Any) -> Any:
    """Declare a field outside a run's identity, such as a label or an interval. It may change on resume."""
    return dataclasses.field(default=default, metadata={INCIDENTAL: True})


def path_field() -> Any:
    """Declare a path or an address. It is taken as typed, `~` is expanded, and it is outside the identity."""
    return dataclasses.field(default=None, metadata={INCIDENTAL: True, PATH: True})


def require(holds: bool, key: str, value: object, rule: str) -> None:
    if not holds:
        raise UserError(f"{key}={value} is not possible: it must be {rule}.")


def require_at_least(key: str, value: float | None, lowest: float) -> None:
    require(value is None or value >= lowest, key, value, f"at least {lowest}")


def require_positive(key: str, value: float | None) -> None:
    require(value is None or value > 0, key, value, "above 0")


def require_choice(key: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise UserError(f"{key}={value} is not a known value. {did_you_mean(value, choices)}")
