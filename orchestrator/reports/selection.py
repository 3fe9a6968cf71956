"""Filter and sort runs by their facts, settings and metrics."""

import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

from orchestrator.errors import UserError, did_you_mean
from orchestrator.reports.summary import Summary, number
from orchestrator.tracking import tags
from orchestrator.tracking.comparable import ScoreBasis, basis_of

_ORDERINGS: dict[str, Any] = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
# The words of the table's headings.
_ALIASES = {"score": "best", "throughput": "examples_per_s", "time": "seconds", "age": "started"}
_SCORES = ("best", "last", "test")
_SPLITS = ("train/", "val/", "test/")
_LARGEST_FIRST = ("examples_per_s", "started")
# An ISO time or the start of one, which sorts as text.
_DATE = re.compile(r"\d{4}(-\d\d(-\d\d(T\d\d(:\d\d){0,2}(\+00:00)?)?)?)?")


@dataclass(frozen=True)
class Condition:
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
        # The table's status column shows the state, so either word finds a run.
        values = [value, summary.state] if self.key == "status" else [value]
        return any(map(self._equals, values)) != (self.relation == "!=")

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
    """MLflow holds `None` and `["a", "b"]` for what is typed as `null` and `[a,b]`."""
    text = text.casefold()
    if text.startswith(("[", "{")):
        return re.sub(r"""["']|(?<=[,:]) """, "", text)
    return "none" if text == "null" else text


def value_of(summary: Summary, key: str) -> Any:
    facts = summary.facts()
    key = _ALIASES.get(key, key)
    return facts[key] if key in facts else summary.params.get(key, summary.run.metrics.get(key))


def select(
    summaries: Sequence[Summary], conditions: Sequence[Condition], sort_key: str | None
) -> list[Summary]:
    _check_keys(summaries, [condition.key for condition in conditions] + ([sort_key] if sort_key else []))
    chosen = [summary for summary in summaries if all(condition.holds(summary) for condition in conditions)]
    if not sort_key:
        return chosen
    sets = _comparable_sets(chosen, sort_key)
    return sorted(chosen, key=lambda summary: _place(summary, sort_key, sets.get(summary.run.id, 0)))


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
            basis = basis_of(scored.run, summary.metric if key in _SCORES else key)
            sets[summary.run.id] = numbers.setdefault(basis, len(numbers))
    return sets


def _place(summary: Summary, key: str, comparable_set: int) -> tuple[Any, ...]:
    """Scores go best first, and each comparable set by itself. Runs without the value go last."""
    key = _ALIASES.get(key, key)
    value = summary.run.start_time if key == "started" else value_of(summary, key)
    amount = number(value)
    if amount is None:
        return (1, value) if isinstance(value, str) else (2,)
    if key in _SCORES:
        return 0, summary.metric, comparable_set, -amount if summary.maximize else amount
    is_main_metric = "/" in key and key.partition("/")[2] == (summary.metric or "").partition("/")[2]
    largest_first = key in _LARGEST_FIRST or (is_main_metric and summary.maximize)
    return 0, comparable_set, -amount if largest_first else amount


def _check_keys(summaries: Sequence[Summary], keys: Iterable[str]) -> None:
    if not summaries:
        return
    known = {*summaries[0].facts(), *_ALIASES}
    for key in keys:
        if key not in known and not any(key in one.params or key in one.run.metrics for one in summaries):
            known.update(name for one in summaries for name in (*one.params, *one.run.metrics))
            raise UserError(f"No run has a setting or a metric named {key}. {did_you_mean(key, known)}")
