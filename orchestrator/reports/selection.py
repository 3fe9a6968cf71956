"""Filter and sort runs by their facts, settings and metrics."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

from orchestrator.errors import UserError, did_you_mean
from orchestrator.reports.summary import Summary, number
from orchestrator.store.tracking import tags
from orchestrator.store.tracking.comparable import ScoreBasis, basis_of

_ORDERINGS: dict[str, Any] = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
# The words of the table's headings.
_ALIASES = {"score": "best", "throughput": "examples_per_s", "time": "seconds", "age": "started"}
_SCORES = ("best", "last", "test")
_SPLITS = ("train/", "val/", "test/")
# An ISO time or the start of one, which sorts as text.
_DATE = re.compile(r"\d{4}(-\d\d(-\d\d(T\d\d(:\d\d){0,2}(\+00:00)?)?)?)?")


@dataclass(frozen=True)
class Condition:
    """A filter of `runs`, such as `score>0.9`."""

    key: str
    relation: str
    wanted: str

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*([^<>=!]+?)\s*(<=|>=|!=|==?|<|>)\s*(.*)", text, re.DOTALL)
        if not match:
            raise UserError(f"{text} is not a filter.\nWrite state=finished, 'name=digits*' or 'score>0.9'.")
        key, relation, wanted = match.groups()
        if key in ("age", "started"):
            wanted = re.sub(r"(?<=\d) (?=\d)", "T", wanted)
            is_pattern = relation not in _ORDERINGS and "*" in wanted
            if key == "age" or not (is_pattern or _DATE.fullmatch(wanted)):
                raise UserError(f"{text} is not a filter by date.\nWrite 'started>2026-01-31', in UTC.")
        elif relation in _ORDERINGS and number(wanted) is None:
            raise UserError(f"{text}: {relation} compares numbers.\nFor text, use = or !=, with * and ?.")
        return cls(key, relation, wanted)

    def holds(self, summary: Summary) -> bool:
        value = value_of(summary, self.key)
        if self.relation in _ORDERINGS:
            if self.key == "started":
                return bool(_ORDERINGS[self.relation](value, self.wanted))
            return number(value) is not None and _ORDERINGS[self.relation](number(value), number(self.wanted))
        is_equal = self._equals(value)
        if self.key == "status":
            # The table's status column shows the state, so either word finds a run.
            is_equal = is_equal or self._equals(summary.state)
        if self.relation == "!=":
            return not is_equal
        return is_equal

    def _equals(self, value: Any) -> bool:
        if self.key == "started":
            return fnmatchcase(value, f"{self.wanted}*")
        if number(value) is not None and number(self.wanted) is not None and self.key != "name":
            return number(value) == number(self.wanted)
        if _as_typed(str(value)) == _as_typed(self.wanted):
            return True
        pattern = self.wanted.casefold().replace("[", "[[]")
        return value is not None and fnmatchcase(str(value).casefold(), pattern)


def _as_typed(text: str) -> str:
    """Give one spelling to MLflow's `None` and `["a", "b"]`, and the user's `null` and `[a,b]`."""
    text = text.casefold()
    if text.startswith(("[", "{")):
        return re.sub(r"""["']|(?<=[,:]) """, "", text)
    if text == "null":
        return "none"
    return text


def value_of(summary: Summary, key: str) -> Any:
    facts = summary.facts()
    key = _ALIASES.get(key, key)
    if key in facts:
        return facts[key]
    return summary.params.get(key, summary.run.metrics.get(key))


def select(
    summaries: Sequence[Summary], conditions: Sequence[Condition], sort_key: str | None
) -> list[Summary]:
    """Return the runs that meet all the conditions, sorted by `sort_key` if there is one."""
    for condition in conditions:
        _require_known_key(summaries, condition.key)
    chosen = [summary for summary in summaries if all(condition.holds(summary) for condition in conditions)]
    if not sort_key:
        return chosen
    _require_known_key(summaries, sort_key)
    sets = _comparable_sets(chosen, sort_key)
    return sorted(chosen, key=lambda summary: _sort_order(summary, sort_key, sets.get(summary.run.id, 0)))


def sort_remark(summaries: Sequence[Summary], key: str) -> str | None:
    """Say how to choose, if sorting by `key` gives several rankings one after another."""
    sets = len(set(_comparable_sets(summaries, key).values()))
    if sets < 2:
        return None
    return (
        f"These runs fall into {sets} sets with other data, targets or metrics. Each is sorted by itself. "
        "A filter such as data.target=NAME picks one."
    )


def _comparable_sets(summaries: Sequence[Summary], key: str) -> dict[str, int]:
    """Give each run that has this score the number of the set that it compares with."""
    key = _ALIASES.get(key, key)
    if key not in _SCORES and not key.startswith(_SPLITS):
        return {}
    by_id = {summary.run.id: summary for summary in summaries}
    numbers: dict[ScoreBasis, int] = {}
    sets = {}
    for summary in sorted(summaries, key=lambda summary: -summary.run.start_time):
        if number(value_of(summary, key)) is not None:
            # A sweep has the score of its best trial.
            scored = by_id.get(summary.run.tags.get(tags.BEST_TRIAL, ""), summary)
            metric = summary.metric if key in _SCORES else key
            basis = basis_of(scored.run, metric)
            sets[summary.run.id] = numbers.setdefault(basis, len(numbers))
    return sets


def _sort_order(summary: Summary, key: str, comparable_set: int) -> tuple[Any, ...]:
    """Put scores best first, and each comparable set by itself. Runs without the value go last."""
    key = _ALIASES.get(key, key)
    if key == "started":
        return 0, comparable_set, -summary.run.start_time
    value = value_of(summary, key)
    amount = number(value)
    if amount is None and isinstance(value, str):
        return 1, value
    if amount is None:
        return (2,)
    is_main_metric = "/" in key and key.partition("/")[2] == (summary.metric or "").partition("/")[2]
    is_a_score = key in _SCORES or is_main_metric
    if key == "examples_per_s" or (is_a_score and summary.maximize):
        amount = -amount
    if key in _SCORES:
        return 0, summary.metric, comparable_set, amount
    return 0, comparable_set, amount


def _require_known_key(summaries: Sequence[Summary], key: str) -> None:
    if not summaries:
        return
    known = {*summaries[0].facts(), *_ALIASES}
    if key in known or any(key in one.params or key in one.run.metrics for one in summaries):
        return
    for summary in summaries:
        known.update(summary.params, summary.run.metrics)
    raise UserError(f"No run has a setting or a metric named {key}. {did_you_mean(key, known)}")
