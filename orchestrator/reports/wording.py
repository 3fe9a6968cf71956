"""Numbers and settings as people read them, the same in the terminal and on the page."""

import re
from collections import Counter
from collections.abc import Iterable

from orchestrator.terminal import count, score_text


def score(value: float | None, deviation: float | None = None) -> str:
    if value is None:
        return ""
    if deviation is None:
        return score_text(value)
    return f"{score_text(value)} ±{score_text(deviation, mean=value)}"


def rate(value: float | None) -> str:
    if value is None:
        return ""
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= 0.9995 * unit:
            return f"{value / unit:.3g}{suffix}"
    return f"{value:.3g}"


def labels(keys: Iterable[str]) -> dict[str, str]:
    """Shorten each key to its last word, where that tells it from the others."""
    words = {key: key.removesuffix("._target_").rpartition(".")[2] for key in keys}
    uses = Counter(words.values())
    for key, word in words.items():
        if uses[word] > 1 or word == "kind":
            words[key] = key
    return words


def setting(key: str, value: str | None) -> str:
    """Return a setting's value in the short form that a table shows."""
    if value is None:
        return "-"
    if key == "seed" and value.count(",") > 3:
        return f"{value.count(',') + 1} seeds"
    if key == "trainer.history":
        if "{" not in value:
            return "-"
        return count(value.count("{"), "change")
    if key.endswith("_target_") and value.startswith(("orchestrator.", "keras.")):
        return value.rpartition(".")[2]
    if re.fullmatch(r"-?\d*\.\d{7,}(e-?\d+)?", value):  # drawn from an interval
        return f"{float(value):.4g}"
    if value == "None":
        return "null"
    return value
