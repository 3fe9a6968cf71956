"""The seed of a script's run, which is fresh unless the command gives one."""

import secrets
from collections.abc import Iterable

from orchestrator.config.overrides import key_of

# People choose smaller seeds, so the number alone says that a run drew it. All of them fit in an int32.
_FRESH_SEEDS = range(2_000_000_000, 2**31)


def fresh_seed() -> int:
    return secrets.choice(_FRESH_SEEDS)


def is_fresh(seed: int) -> bool:
    return seed in _FRESH_SEEDS


def typed_seed(overrides: Iterable[str]) -> str | None:
    """Return the value that these overrides give to `seed`, as it was typed, or None if they give none."""
    values = [text.partition("=")[2] for text in overrides if key_of(text) == "seed"]
    if values:
        return values[-1]
    return None
