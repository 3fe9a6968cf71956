"""Settings under `data.`: where the rows come from, and how they become arrays."""

import codecs
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.config.checks import incidental, path_field, require, require_at_least, require_choice

COLUMN_KINDS = ("number", "category", "date", "text", "vector", "tokens", "image", "array", "ignore")
# What each kind of target sets in an ordinary experiment, unless the user has chosen otherwise.
TARGET_KINDS: dict[str, tuple[str, ...]] = {
    "class": (),
    "number": (),
    "text": (),
    "none": (),
    "labels": ("task=labels",),
    "tags": ("task=tags", "model=tagger", "data.max_tokens=1024"),
    "mask": ("task=mask", "model=unet", "data.input_kind=image"),
    "array": ("task=array",),
}
SEVERAL = "several"
_USUAL_TOKENS = 128
DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|"}
_LOWEST = {
    "negatives": 0,
    "hard_negatives": 0,
    "limit": 1,
    "image_size": 1,
    "max_tokens": 1,
    "split_seed": 0,
    "folds": 2,
    "vocabulary_size": 300,
}


def _is_encoding(name: str) -> bool:
    try:
        return isinstance(codecs.decode(b"", name), str)
    except (LookupError, TypeError, ValueError):
        return False


# For each key that holds free text, a test of it and that test in words.
_TEXT_RULES: dict[str, tuple[Callable[[str], Any], str]] = {
    "delimiter": (
        re.compile(r"[^\r\n]+").fullmatch,
        f"the characters between fields, or one of {', '.join(DELIMITERS)}, space",
    ),
    "comment": (str.strip, "a mark such as #, or none"),
    "checksum": (
        re.compile(r"(?i)(sha256:)?[0-9a-f]{64}|md5:[0-9a-f]{32}").fullmatch,
        "a SHA-256 digest in hexadecimal, or md5:DIGEST",
    ),
    "encoding": (_is_encoding, "an encoding such as cp949"),
}


@dataclass
class DataSettings:
    source: str | dict[str, Any] | None = None
    language: str = "english"
    path: str | None = path_field()
    validation_path: str | None = path_field()
    test_path: str | None = path_field()
    checksum: str | None = incidental(None)
    limit: int | None = None

    columns: list[str] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    comment: str | None = None
    decimal: str | None = None
    day_first: bool | None = None
    sheet: str | None = None
    on_bad_row: str = "stop"
    transform: str | None = None
    reads: list[str] | None = incidental(None)
    freeze_random: bool = incidental(False)

    inputs: list[str] | None = None
    input_kind: str | None = None
    kinds: list[str] | None = None
    target: str | list[str] | None = None
    target_kind: str = "class"
    weight: str | None = None
    fold_case: bool = True
    image_size: int | None = None
    vocabulary_size: int | None = None
    tokenizer: str | None = path_field()
    max_tokens: int | None = _USUAL_TOKENS
    refit_scaling: bool = False

    validation_fraction: float = 0.1
    group: str | None = None
    split_seed: int = 0
    split_by: str | None = None
    folds: int | None = None
    fold: int | None = None

    negatives: int = 0
    hard_negatives: int = 0
    batch_transform: str | None = None
    cache_dir: str | None = path_field()

    def __post_init__(self) -> None:
        fraction = self.validation_fraction
        require(0 <= fraction < 1, "data.validation_fraction", fraction, "at least 0 and under 1")
        require_choice("data.target_kind", self.target_kind, TARGET_KINDS)
        self._check_target()
        self._check_source()
        require_choice("data.on_bad_row", self.on_bad_row, ("stop", "skip"))
        for key, lowest in _LOWEST.items():
            require_at_least(f"data.{key}", getattr(self, key), lowest)
        is_a_fold = self.fold is None or 0 <= self.fold < (self.folds or 0)
        require(is_a_fold, "data.fold", self.fold, "at least 0 and under data.folds")
        if self.split_by is not None:
            is_alone = self.folds is None and self.group is None
            require(is_alone, "data.split_by", self.split_by, "used without data.folds and data.group")
            require(fraction > 0, "data.validation_fraction", fraction, "above 0 with data.split_by")
        require(self.inputs != [], "data.inputs", self.inputs, "a list of at least one column")
        if not self.transform and not self.source_function:
            rule = "left out where there is no data.source or data.transform of your own"
            require(self.reads is None, "data.reads", self.reads, rule)
        require_choice("data.input_kind", self.input_kind, COLUMN_KINDS[:-1])
        require_choice("data.decimal", self.decimal, ("point", "comma"))
        for key, (is_valid, rule) in _TEXT_RULES.items():
            text = getattr(self, key)
            require(text is None or bool(is_valid(text)), f"data.{key}", text, rule)
        for entry in self.kinds or ():
            require(":" in entry, "data.kinds", self.kinds, "a list of COLUMN:KIND, such as [zip:category]")
        for kind in self.kind_by_column().values():
            require_choice("data.kinds", kind, COLUMN_KINDS)

    @property
    def targets(self) -> list[str]:
        """The columns that `target` names."""
        if isinstance(self.target, list):
            return self.target
        return list(filter(None, [self.target]))

    @property
    def token_limit(self) -> int:
        """`max_tokens`, where no pretrained encoder has a length of its own to stand for None."""
        return self.max_tokens or _USUAL_TOKENS

    @property
    def kind_of_target(self) -> str:
        """`target_kind`, or "several" for a list of classes and numbers."""
        if len(self.targets) > 1 and self.target_kind in ("class", "number"):
            return SEVERAL
        return self.target_kind

    @property
    def source_function(self) -> str | None:
        """The dotted name of the user's own source, if there is one."""
        name = self.source["_target_"] if isinstance(self.source, dict) else self.source
        if name and "." in name:
            return name
        return None

    @property
    def source_arguments(self) -> dict[str, Any]:
        if not isinstance(self.source, dict):
            return {}
        return {name: value for name, value in self.source.items() if name != "_target_"}

    def _check_target(self) -> None:
        if isinstance(self.target, list):
            names = self.target
            require(0 < len(names) == len(set(names)), "data.target", names, "a column, or different ones")
            if len(names) == 1:
                self.target = names[0]

    def _check_source(self) -> None:
        source = self.source
        form = "a name, or a function with its arguments, as {_target_:mine.load,size:24}"
        if isinstance(source, dict):
            require("." in str(source.get("_target_")), "data.source", source, form)
            if not self.source_arguments:
                self.source = source["_target_"]
        elif source:
            require(source[0] != "{", "data.source", source, f"{form}, with any other text in quotes")

    def tokenizer_file(self) -> Path | None:
        if self.tokenizer:
            return Path(os.path.expanduser(self.tokenizer))
        return None

    def kind_by_column(self) -> dict[str, str]:
        entries = (entry.rpartition(":") for entry in self.kinds or ())
        return {name: kind.strip() for name, _, kind in entries}
