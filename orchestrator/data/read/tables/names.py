"""Column names, matched as people type them: letter case, spaces and Unicode form do not count."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from orchestrator.errors import UserError, did_you_mean

MOST_COLUMNS = 20_000
_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\0-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\u200b\u200e\u200f\ufeff]")
_NARROW = {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}


def tidy(name: str) -> str:
    """Return a name composed, with single spaces, and without what is invisible or would steer a terminal."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", name)).split())


def narrow(name: str) -> str:
    """Turn full-width letters and digits, which East Asian keyboards type, into ASCII."""
    if name.isascii():
        return name
    return name.translate(_NARROW)


def folded(name: str) -> str:
    return re.sub(r"[\s_]+", "", narrow(tidy(name)).casefold())


def require_few_columns(count: int, file: str) -> None:
    if count > MOST_COLUMNS:
        raise UserError(
            f"{file} has {count:,} columns, and the limit is {MOST_COLUMNS:,}.\n"
            "Keep long vectors in one list column of a Parquet file, or in an .npz file."
        )


def header_names(cells: Sequence[str], file: str, wanted: Sequence[str] = ()) -> list[str]:
    """Return a distinct name for each cell of a header."""
    require_few_columns(len(cells), file)
    names = []
    seen = Counter[str]()
    for position, cell in enumerate(cells, 1):
        name = tidy(cell) or f"unnamed {position}"
        seen[name] += 1
        if seen[name] > 1:
            if folded(name) in map(folded, wanted):
                raise UserError(f"{file} has two columns named {name}.\nRename one of them.")
            name += f" ({seen[name]})"
        names.append(name)
    return names


def find(wanted: Sequence[str], present: Sequence[str]) -> dict[str, str]:
    """Return the column that each wanted name stands for, where there is one. An exact match wins."""
    exact = set(present)
    if exact.issuperset(wanted):
        return {name: name for name in wanted}
    loose = {folded(name): name for name in reversed(present)}
    found = {}
    for name in wanted:
        if name in exact:
            found[name] = name
        elif folded(name) in loose:
            found[name] = loose[folded(name)]
    return found


def require(wanted: Sequence[str], present: Sequence[str], file: str, advice: str = "") -> dict[str, str]:
    found = find(wanted, present)
    for name in wanted:
        if name not in found:
            hint = did_you_mean(name, (column[:40] for column in present))
            raise UserError(f"{file} has no column {name}. {hint}\n{advice}".strip())
    return found
