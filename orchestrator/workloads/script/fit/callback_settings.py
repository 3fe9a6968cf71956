"""The values that a call's Keras callbacks start with: their attributes, closures and globals."""

import collections
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from orchestrator.credentials.detection import masker
from orchestrator.engine.digests import digest_of
from orchestrator.engine.python_state.object_graph import (
    CONTAINERS,
    KERAS_OBJECTS,
    SCALARS,
    children_of,
    items_of,
    walk,
)
from orchestrator.engine.python_state.small_tables import is_small_table

BEGUN = " (begun)"  # marks the path of a value as it is after the begin hooks
# A text with a digit or a separator may be a dated name, a temporary folder, an id or a key.
_PLAIN_WORDS = re.compile(r"[^\d/\\]*")
_SAMPLED_BYTES = 1 << 20
_LARGEST_SETTING = 1e9
# A callback may refer to a whole data set, of which the start has to do. Nearer values come first.
_MOST_ITEMS = 200
_MOST_VALUES = 10_000


class CallbackSettings:
    """The values that `roots` lead to, by paths such as `EarlyStopping#1.patience`.

    Args:
        skipped: Objects that are left out, with all that only they lead to.
        has_begun: Whether the begin hooks have run. What they measure, load or find on the disk differs
            at each start, so then only numbers and words such as people type count.
    """

    def __init__(self, roots: Mapping[str, Any], skipped: Sequence[Any], has_begun: bool = False) -> None:
        entries = walk(roots.items(), _children, skipped, _is_setting)
        settings = ((path, value) for path, value in entries if _is_setting(value))
        self._values = dict(itertools.islice(settings, _MOST_VALUES))
        self._has_begun = has_begun

    @property
    def texts(self) -> dict[str, str]:
        """Return every text and path, some of which name the folders that the callbacks write to."""
        items = self._values.items()
        return {path: os.fsdecode(value) for path, value in items if isinstance(value, str | os.PathLike)}

    @property
    def digests(self) -> dict[str, int]:
        """Return digests of what should be the same at every start, which leaves out times and the like."""
        masked = masker()
        values = collections.defaultdict(list)
        for path, value in self._values.items():
            if is_small_table(value):
                value = value.select_dtypes("number").to_numpy(float)
            if isinstance(value, str) and _PLAIN_WORDS.fullmatch(value):
                value = masked(_name_in(path), value)  # a renewed password changes nothing
            # The items of a container share one digest, so that the record stays small.
            container = path.partition("[")[0].rstrip(":")
            values[container].append(_lasting(value, self._has_begun))
        return {path: digest_of(each, _SAMPLED_BYTES) for path, each in values.items()}


def _is_setting(value: Any) -> bool:
    is_array = isinstance(value, np.generic | np.ndarray)
    return type(value) in SCALARS or is_array or isinstance(value, os.PathLike) or is_small_table(value)


def _children(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    for where, child in itertools.islice(children_of(path, value), _MOST_ITEMS):
        if not isinstance(child, KERAS_OBJECTS):
            yield where, child
    if isinstance(value, CONTAINERS):
        yield from itertools.islice(items_of(path, value, scalars=True), _MOST_ITEMS)


def _name_in(path: str) -> str:
    """Return the last attribute, variable or key of a path."""
    return re.findall(r"\w+", path)[-1]


def _lasting(value: Any, has_begun: bool) -> Any:
    """Return the value, or None for one that may differ at each start of the same script."""
    if value is None or isinstance(value, os.PathLike):
        return None
    if isinstance(value, str):
        if _PLAIN_WORDS.fullmatch(value):
            return value
        return None
    if has_begun and type(value) not in (int, float):
        return None
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "OVMSU":
            return None
        return np.asarray(value)
    # A time, a deadline or a size has many digits. So has a computed rate, but that is below 1.
    has_many_digits = abs(value) > _LARGEST_SETTING or float(f"{value:.6g}") != value
    if has_many_digits and (has_begun or abs(value) >= 1):
        return None
    return value
