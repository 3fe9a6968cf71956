"""The values that a call's Keras callbacks start with: their attributes, closures and globals."""

import collections
import itertools
import os
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from orchestrator.credentials.detection import masker
from orchestrator.engine.digests import digest_of
from orchestrator.engine.python_state.object_graph import (
    KERAS_OBJECTS,
    SCALARS,
    children_of,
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


@dataclass(frozen=True)
class CallbackSettings:
    """Both parts are keyed by a value's path, such as `EarlyStopping#1.patience`.

    Attributes:
        digests: The values that should be the same at every start. Measurements, such as times, are left out.
        texts: Every text and path, some of which name the folders that the callbacks write to.
    """

    digests: dict[str, int]
    texts: dict[str, str]

    @classmethod
    def of(cls, roots: Mapping[str, Any], skipped: Sequence[Any], has_begun: bool = False) -> Self:
        """Collect what `roots` lead to, but for the objects in `skipped`.

        Args:
            has_begun: Whether the begin hooks have run. What they measure, load or find on the disk differs
                at each start, so then only numbers and words such as people type count.
        """
        masked = masker()
        values: dict[str, list[Any]] = collections.defaultdict(list)
        texts = {}
        for path, value in itertools.islice(_leaves(roots, skipped), _MOST_VALUES):
            if isinstance(value, str | os.PathLike):
                texts[path] = os.fsdecode(value)
            if is_small_table(value):
                value = value.select_dtypes("number").to_numpy(float)
            if isinstance(value, str) and _PLAIN_WORDS.fullmatch(value):
                value = masked(_name_in(path), value)  # a renewed password changes nothing
            # The items of a container share one digest, so that the record stays small.
            values[path.partition("[")[0].rstrip(":")].append(_lasting(value, has_begun))
        digests = {path: digest_of(each, _SAMPLED_BYTES) for path, each in values.items()}
        return cls(digests, texts)


def _leaves(roots: Mapping[str, Any], skipped: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    seen = {id(each): each for each in skipped}
    paths: set[str] = set()
    pending = collections.deque(roots.items())
    while pending:
        path, value = pending.popleft()
        if path in paths or id(value) in seen or isinstance(value, KERAS_OBJECTS):
            continue
        paths.add(path)
        if (
            type(value) in SCALARS
            or isinstance(value, np.generic | np.ndarray | os.PathLike)
            or is_small_table(value)
        ):
            yield path, value
            continue
        seen[id(value)] = value
        pending.extend(itertools.islice(children_of(path, value), _MOST_ITEMS))
        pending.extend(itertools.islice(_scalars_in(path, value), _MOST_ITEMS))


def _scalars_in(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what `children_of` leaves out, since it cannot change in place."""
    if isinstance(value, dict):
        yield from ((f"{path}[{key!r}]", each) for key, each in value.items() if type(each) in SCALARS)
    elif isinstance(value, list | tuple | collections.deque):
        yield from ((f"{path}[{index}]", each) for index, each in enumerate(value) if type(each) in SCALARS)
    elif isinstance(value, types.FunctionType):
        # A notebook's code is not hashed, so the numbers in a schedule count here.
        numbers = [each for each in value.__code__.co_consts if type(each) in (int, float)]
        yield path, np.array(numbers, float)


def _name_in(path: str) -> str:
    """Return the last attribute, variable or key of a path."""
    return re.findall(r"\w+", path)[-1]


def _lasting(value: Any, has_begun: bool) -> Any:
    """Return the value, or None for one that may differ at each start of the same script."""
    if value is None or isinstance(value, os.PathLike):
        return None
    if isinstance(value, str):
        return value if _PLAIN_WORDS.fullmatch(value) else None
    if has_begun and type(value) not in (int, float):
        return None
    if isinstance(value, np.ndarray | np.generic):
        return None if value.dtype.kind in "OVMSU" else np.asarray(value)
    # A time, a deadline or a size has many digits. So has a computed rate, but that is below 1.
    has_many_digits = abs(value) > _LARGEST_SETTING or float(f"{value:.6g}") != value
    if has_many_digits and (has_begun or abs(value) >= 1):
        return None
    return value
