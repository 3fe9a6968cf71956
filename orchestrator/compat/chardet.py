"""Guess encodings with a chardet before 7.8, such as the one that Colab has."""

import codecs
import contextlib
import functools
from collections.abc import Sequence
from importlib import metadata

# These releases misread short texts, such as a column of two labels, and are unsure when they do.
_LEAST_CONFIDENCE = 0.95
_SUPERSETS = {"euc_kr": "cp949", "shift_jis": "cp932", "gb2312": "gb18030"}


@functools.cache
def is_old_chardet() -> bool:
    major, minor = metadata.version("chardet").split(".")[:2]
    return (int(major), int(minor)) < (7, 8)


def guess_with_old_chardet(sample: bytes, candidates: Sequence[str] | None = None) -> str | None:
    """Return Python's name for the encoding of `sample`, or None unless it is sure and among `candidates`."""
    import chardet

    if b"\0" not in sample:
        with contextlib.suppress(UnicodeDecodeError):
            codecs.getincrementaldecoder("utf-8")().decode(sample)  # its last character may be cut
            return "utf-8"
    guess = chardet.detect(sample)
    if not guess["encoding"] or guess["confidence"] < _LEAST_CONFIDENCE:
        return None
    try:
        name = codecs.lookup(guess["encoding"]).name
    except LookupError:
        return None
    name = _SUPERSETS.get(name, name)
    if candidates is None or name in candidates:
        return name
    return None
