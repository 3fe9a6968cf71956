"""From the evidence about each column to its kind."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from orchestrator.config.data import DataSettings
from orchestrator.data.columns.base import Column
from orchestrator.data.columns.evidence import MOST_STRAYS, Evidence
from orchestrator.data.columns.images import ImageColumn
from orchestrator.data.columns.labels import CategoryColumn
from orchestrator.data.columns.lists import ArrayColumn, TokensColumn
from orchestrator.data.columns.numeric import DateColumn, NumberColumn, NumberTarget, VectorColumn
from orchestrator.data.columns.text import TextColumn
from orchestrator.errors import UserError

# With no more distinct values than this, a column is a set of categories, however few rows it has.
FEW_VALUES = 20
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|key|no|number)\.?$|^(index|unnamed.*|__index.*)$)|[a-z](Id|ID)$|번호$"
)
TOKENS_NAME = re.compile(r"(?i)token|(^|[\W_])ids$")


@dataclass(frozen=True)
class Planner:
    """Decides over all columns together: one column's 1,5 tells what another's 1,234 means."""

    evidence: Mapping[str, Evidence]
    settings: DataSettings

    def reason_to_ignore(self, name: str) -> str | None:
        """Why a model is better off without a column that the user did not ask for."""
        evidence, kind = self.evidence[name], self.kind(name)
        if not evidence.counts["present"]:
            return "it is empty"
        if len(evidence.distinct) == 1 and evidence.counts["present"] == evidence.counts["rows"] > 1:
            return "it is the same in every row"
        varied = len(evidence.distinct) > FEW_VALUES
        whole = kind in ("category", "text") or (kind == "number" and not evidence.counts["fractions"])
        if whole and varied and _IDENTIFIER_NAME.search(name) and evidence.variety > 0.25:
            return "it looks like an identifier"
        if kind == "text" and evidence.share("words") < 1.2:
            return "it looks like an identifier"
        sparse = evidence.counts["present"] < evidence.counts["rows"] / 2
        if kind in ("category", "text") and sparse and evidence.share("words") >= 4:
            return "it holds free-text remarks on a few rows"
        if self.settings.input_kind not in (None, kind):
            return f"it does not look like {self.settings.input_kind}"
        return None

    def kind(self, name: str) -> str:
        evidence = self.evidence[name]
        if "kind" in evidence.hints:
            return evidence.hints["kind"]
        varied = len(evidence.distinct) > FEW_VALUES
        # A few stray cells do not turn a column of many different numbers or dates into categories.
        enough = 0.9 if varied else 1
        if evidence.share("lists") >= 0.9 and evidence.shapes:
            one_length = len(evidence.shapes) == 1 and not TOKENS_NAME.search(name)
            return "vector" if one_length or evidence.counts["fractions"] else "tokens"
        codes = evidence.counts["padded"] and not evidence.counts["fractions"]
        if evidence.share("numbers") >= enough and not codes:
            return "number"
        if evidence.share("dates") >= enough:
            return "date"
        distinct, words = evidence.variety, evidence.share("words")
        if self.settings.input_kind == "text" and words >= 2:
            return "text"
        if (varied and distinct > (0.1 if words >= 4 else 0.5)) or (words >= 3 and distinct > 0.8):
            return "text"
        return "category"

    def remark(self, name: str) -> str | None:
        evidence, kind = self.evidence[name], self.kind(name)
        if kind not in ("category", "text"):
            return None
        if evidence.share("numbers") > 0.5 and evidence.counts["other"]:
            return (
                f"{evidence.first['other']}. So this column of mostly numbers is read as {kind}; "
                f"'data.kinds=[{name}:number]' would take such cells as missing."
            )
        if evidence.share("units") > 0.9 and len(evidence.distinct) > FEW_VALUES:
            return (
                f"{evidence.first['units']}. So this column is read as {kind}. "
                "If it is a quantity, take the unit off, in the file or with data.transform."
            )
        return None

    def column(self, name: str, kind: str) -> Column:
        settings = self.settings
        if kind == "text":
            return TextColumn(name, settings.max_tokens)
        if kind == "category":
            return CategoryColumn(name, fold_case=settings.fold_case)
        if kind == "tokens":
            return TokensColumn(name, settings.max_tokens)
        evidence = self.evidence[name]
        if kind == "image":
            return ImageColumn(name, settings.image_size, float(evidence.hints.get("white", 255)))
        shape = max(sorted(evidence.shapes), key=evidence.shapes.__getitem__, default=())
        if kind == "array":
            return ArrayColumn(name, shape, _array_type(evidence))
        held = {"number": "numbers", "date": "dates", "vector": "lists"}[kind]
        if not evidence.counts[held]:
            raise UserError(
                f"The column {name} holds no {held}, so it cannot be a {kind}.\nCorrect data.kinds."
            )
        if kind == "vector":
            return VectorColumn(name, length=math.prod(shape))
        strays = evidence.strays.get(kind, [])
        known = strays if len(strays) <= MOST_STRAYS else None
        if kind == "date":
            return DateColumn(name, strays=known, day_first=self._day_first(name))
        return NumberColumn(name, strays=known, decimal=self.decimal(name))

    def number_target(self, name: str) -> NumberTarget:
        shapes = self.evidence[name].shapes
        if shapes:
            return NumberTarget(name, length=math.prod(max(sorted(shapes), key=shapes.__getitem__)))
        if self.evidence[name].share("other") > 0.5:
            raise UserError(
                f"{self.evidence[name].first['other']}, and most of the target is no number either.\n"
                "Name another data.target, or learn classes with +experiment=table."
            )
        return NumberTarget(name, decimal=self.decimal(name))

    def decimal(self, name: str) -> str:
        evidence = self.evidence[name]
        told = self.settings.decimal or self._majority(name, "numbers", "only point", "only comma")
        if told:
            return told.removeprefix("only ")
        for unsure in ("unsure comma", "unsure point"):
            if evidence.counts[unsure]:
                raise UserError(
                    f"{evidence.first[unsure]}, and its mark may set off thousands or decimals.\n"
                    "Name the decimal mark: data.decimal=point or data.decimal=comma."
                )
        return "point"

    def _day_first(self, name: str) -> bool:
        if self.settings.day_first is not None:
            return self.settings.day_first
        told = self._majority(name, "dates", "only month first", "only day first")
        if not told and self.evidence[name].counts["unsure date"]:
            raise UserError(
                f"{self.evidence[name].first['unsure date']}, and the day or the month may come first.\n"
                "Pass data.day_first=true or data.day_first=false."
            )
        return told == "only day first"

    def _majority(self, name: str, held: str, *readings: str) -> str | None:
        """The reading that the column's own cells show, or else those of the columns like it."""
        for counts in (self.evidence[name].counts, self._counts_by_kind[held]):
            if any(counts[reading] for reading in readings):
                return max(readings, key=counts.__getitem__)
        return None

    @cached_property
    def _counts_by_kind(self) -> dict[str, Counter[str]]:
        return {
            held: sum(
                (other.counts for other in self.evidence.values() if other.share(held) > 0.9), Counter()
            )
            for held in ("numbers", "dates")
        }


def _array_type(evidence: Evidence) -> str:
    dtype = evidence.hints.get("dtype", "float" if evidence.counts["fractions"] else "int64")
    return dtype if re.fullmatch(r"u?int\d+|bool", dtype) else "float32"
