"""From the evidence about each column to its kind."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from orchestrator.config.data import DataSettings
from orchestrator.data.columns.base import Column
from orchestrator.data.columns.date_text import FORMS
from orchestrator.data.columns.evidence import MOST_STRAYS, Evidence
from orchestrator.data.columns.images import ImageColumn
from orchestrator.data.columns.labels import MOST_CATEGORIES, MOST_CODES, CategoryColumn
from orchestrator.data.columns.lists import ArrayColumn, TokensColumn
from orchestrator.data.columns.numeric import DateColumn, NumberColumn, VectorColumn
from orchestrator.data.columns.text import TextColumn
from orchestrator.data.read.tables.header import ROW_NAMES
from orchestrator.errors import UserError

# With no more distinct values than this, a column is a set of categories, however few rows it has.
FEW_VALUES = 20
COUNTS_ROWS = "it counts the rows"
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|key|no|number)\.?$|^(index|unnamed.*|__index.*)$)|[a-z](Id|ID)$|번호$"
)
_ENTITY = (
    "user|item|movie|product|customer|member|seller|store|shop|song|book"
    "|사용자|유저|아이템|상품|고객|회원|영화"
)
_ENTITY_NAME = re.compile(rf"(?i)({_ENTITY})[\W_]?(id|idx|no|number|key|code|번호|코드|아이디)?")
_CODE_NAME = re.compile(r"(?i:(^|[\W_])(id|code|zip|(zip|post)code)$)|[a-z](Id|ID|Code)$|(번호|코드|아이디)$")
TOKENS_NAME = re.compile(r"(?i)token|(^|[\W_])ids$")


@dataclass(frozen=True)
class Planner:
    """Decides over all columns together: one column's 1,5 tells what another's 1,234 means.

    With `keeps_numbers`, numbers are never dates, codes or vectors. A preparation step is given them so.
    """

    evidence: Mapping[str, Evidence]
    settings: DataSettings
    keeps_numbers: bool = False

    def reason_to_ignore(self, name: str) -> str | None:
        """Say why a model is better off without a column that the user did not ask for."""
        evidence = self.evidence[name]
        kind = self.kind(name)
        if not evidence.counts["present"]:
            return "it is empty"
        if len(evidence.distinct) == 1 and evidence.counts["present"] == evidence.counts["rows"] > 1:
            return "it is the same in every row"
        if name == ROW_NAMES:
            return "it names the rows"
        if "declared" in evidence.hints and kind == "text":
            return None
        varied = len(evidence.distinct) > FEW_VALUES
        whole = kind in ("category", "text") or (kind == "number" and not evidence.counts["fractions"])
        # A user who comes up only a few times is still something to learn about.
        is_entity = _ENTITY_NAME.fullmatch(name)
        is_named_so = is_entity or _IDENTIFIER_NAME.search(name)
        most_variety = 0.9 if is_entity else 0.25
        if whole and varied and is_named_so and evidence.variety > most_variety:
            return "it looks like an identifier"
        if evidence.counts_rows and kind != "date":
            return COUNTS_ROWS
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
        if "declared" in evidence.hints and not self.keeps_numbers:
            return evidence.hints["declared"].removeprefix("sparse ")
        varied = len(evidence.distinct) > FEW_VALUES
        # A few stray cells do not turn a column of many different numbers or dates into categories.
        enough = 0.9 if varied else 1
        if evidence.share("lists") >= 0.9 and evidence.shapes:
            one_length = len(evidence.shapes) == 1 and not TOKENS_NAME.search(name)
            if one_length or evidence.counts["fractions"]:
                return "vector"
            return "tokens"
        form = self._date_form(name)
        if form and self._has_only_dates(name, form, enough):
            return "date"
        codes = evidence.counts["padded"] and not evidence.counts["fractions"]
        if evidence.share("numbers") >= enough and not codes:
            if self._holds_codes(name):
                return "category"
            return "number"
        if evidence.share("dates") >= enough:
            return "date"
        distinct = evidence.variety
        words = evidence.share("words")
        if self.settings.input_kind == "text" and words >= 2:
            return "text"
        if self.bare_length(name) and not TOKENS_NAME.search(name):
            return "vector"
        if self._holds_codes(name) and words < 1.2 and distinct <= 0.9:
            return "category"
        most_variety = 0.1 if words >= 4 else 0.5
        if (varied and distinct > most_variety) or (words >= 3 and distinct > 0.8):
            return "text"
        return "category"

    def remark(self, name: str) -> str | None:
        evidence = self.evidence[name]
        kind = self.kind(name)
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
            return TextColumn(name, settings.token_limit)
        if kind == "category":
            most = MOST_CODES if _is_named_as_codes(name) else MOST_CATEGORIES
            return CategoryColumn(name, fold_case=settings.fold_case, most=most)
        if kind == "tokens":
            return TokensColumn(name, settings.token_limit)
        evidence = self.evidence[name]
        if kind == "image":
            return ImageColumn(name, settings.image_size, float(evidence.hints.get("white", 255)))
        if kind == "array":
            return ArrayColumn(name, commonest(evidence.shapes), _array_type(evidence))
        if kind == "vector":
            return _vector_column(name, evidence)
        if kind == "date":
            form = self._date_form(name)
            if not form and not evidence.counts["dates"]:
                raise _holds_none(name, "dates", kind)
            strays = _strays(evidence, f"{form} date" if form else kind)
            return DateColumn(name, strays=strays, day_first=self._day_first(name), form=form)
        # A function's numbers are an array unless `data.kinds` says otherwise, and are not counted.
        is_from_function = evidence.hints.get("kind") == "array" and not evidence.shapes
        if not evidence.counts["numbers"] and not is_from_function:
            raise _holds_none(name, "numbers", kind)
        return NumberColumn(name, strays=_strays(evidence, kind), decimal=self.decimal(name))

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

    def _date_form(self, name: str) -> str | None:
        """Return the one of `FORMS` that makes dates of the most cells, if those are more than without it."""
        counts = self.evidence[name].counts
        form = max(FORMS, key=lambda form: counts[f"{form} dates"])
        if self.keeps_numbers or counts[f"{form} dates"] <= counts["dates"]:
            return None
        return form

    def _has_only_dates(self, name: str, form: str, enough: float) -> bool:
        """Whether enough cells have this form.

        One number that is no date shows that the others are dates by chance.
        """
        evidence = self.evidence[name]
        has_other_numbers = evidence.counts[f"{form} dates"] < evidence.counts["numbers"]
        if evidence.share("numbers") > 0.5 and (has_other_numbers or _is_named_as_codes(name)):
            return False
        return evidence.share(f"{form} dates") >= enough

    def _holds_codes(self, name: str) -> bool:
        return (
            not self.keeps_numbers
            and not self.evidence[name].counts["fractions"]
            and _is_named_as_codes(name)
        )

    def bare_length(self, name: str) -> int | None:
        """Return the length of nearly all cells, if they are numbers with spaces or commas between them."""
        evidence = self.evidence[name]
        for length, cells in evidence.lengths.items():
            if cells >= 0.9 * evidence.counts["present"] and not self.keeps_numbers:
                return length
        return None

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
        """Return the reading that the column's own cells show, or else those of the columns like it."""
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


def _is_named_as_codes(name: str) -> bool:
    return bool(_ENTITY_NAME.fullmatch(name) or _CODE_NAME.search(name))


def commonest(counts: Counter[Any]) -> Any:
    """Return the commonest shape or length. A tie goes to the smallest, and no counts give ()."""
    return max(sorted(counts), key=counts.__getitem__, default=())


def _vector_column(name: str, evidence: Evidence) -> VectorColumn:
    if evidence.hints.get("declared") == "sparse vector":
        return VectorColumn(name, length=max(evidence.shapes)[0], sparse=True)
    if evidence.lengths.total() > evidence.counts["lists"]:
        return VectorColumn(name, length=commonest(evidence.lengths))
    if not evidence.counts["lists"]:
        raise _holds_none(name, "lists", "vector")
    return VectorColumn(name, length=math.prod(commonest(evidence.shapes)))


def _holds_none(name: str, held: str, kind: str) -> UserError:
    return UserError(f"The column {name} holds no {held}, so it cannot be a {kind}.\nCorrect data.kinds.")


def _strays(evidence: Evidence, kind: str) -> list[str] | None:
    strays = evidence.strays.get(kind, [])
    if len(strays) > MOST_STRAYS:
        return None
    return strays


def _array_type(evidence: Evidence) -> str:
    if "dtype" not in evidence.hints and not evidence.counts["fractions"]:
        return "int64"
    if re.fullmatch(r"u?int\d+|bool", evidence.hints.get("dtype", "")):
        return evidence.hints["dtype"]
    return "float32"
