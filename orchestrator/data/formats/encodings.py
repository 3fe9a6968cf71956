"""Text in any encoding as UTF-8. An encoding that is not given is guessed by chardet, shown and recorded."""

import codecs
import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

import pyarrow as pa

from orchestrator.compat.chardet import guess_with_old_chardet, is_old_chardet
from orchestrator.data.tables.names import tidy
from orchestrator.data.tables.pieces import Findings, ReadOptions
from orchestrator.errors import UserError

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_SAMPLE_BYTES = 1_000_000
# Marks bytes that the encoding does not allow. UTF-8 never holds the mark, so the line is found later.
codecs.register_error("orchestrator.mark", lambda error: ("\udcff", error.end))


def as_utf8(blocks: Iterable[bytes], file: str, options: ReadOptions, findings: Findings) -> Iterator[bytes]:
    """The blocks of a file's bytes, decoded. Raises `UserError` if they are no text."""
    blocks = iter(blocks)
    data = next(blocks, b"")
    encoding = declared_encoding(data)
    data = data.removeprefix(codecs.BOM_UTF8)
    is_wide = not encoding and _is_wide(data)
    # Until the first byte beyond ASCII, the common encodings cannot be told apart, and need not be.
    while not encoding and not is_wide and data and data.isascii():
        yield data
        data = next(blocks, b"")
    following = next(blocks, b"")
    encoding = encoding or encoding_of(data + following[:4096], file, options, findings)
    decoder = codecs.getincrementaldecoder(encoding)("orchestrator.mark")
    while data:
        if encoding != "utf-8":
            try:
                data = decoder.decode(data, not following).encode(errors="surrogateescape")
            except UnicodeError as error:
                raise UserError(
                    f"{file} cannot be read as {encoding} ({error}).\n"
                    "Correct data.encoding, or save the file as UTF-8."
                ) from None
        yield data
        data, following = following, next(blocks, b"")


def declared_encoding(start: bytes) -> str | None:
    return next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)


def _is_wide(start: bytes) -> bool:
    """UTF-16 and UTF-32 are full of zero bytes. So are binary files."""
    return start[:4096].count(0) > len(start[:4096]) // 50


def encoding_of(data: bytes, file: str, options: ReadOptions, findings: Findings) -> str:
    """Of text without a byte order mark. UTF-8 stays UTF-8, so that one setting serves a mix of files."""
    first = re.search(rb"[\x80-\xff]", data)
    is_wide = _is_wide(data)
    start = data.rfind(b"\n", 0, first.start()) + 1 if first and not is_wide else 0
    sample = data[start : start + _SAMPLE_BYTES]
    if not is_wide and _is_utf8_but_for_damage(sample):
        return "utf-8"
    if options.encoding and (
        not is_wide or codecs.lookup(options.encoding).name.startswith(("utf-16", "utf-32"))
    ):
        return options.encoding
    if options.has_first_rules and not is_wide and (encoding := _first_rules_guess(sample)):
        return encoding
    # Numbers and words that repeat mislead the guess: on small tables of Korean labels it is mostly wrong.
    words = (word for word in re.split(rb"[\0-/:-?]+", sample) if not word.isascii())
    evidence = sample if is_wide else b" ".join(dict.fromkeys(words))
    key = hashlib.sha256(evidence).hexdigest()[:16]
    encoding = findings.guesses.get(key) or _recorded(options, key, evidence) or _detected(evidence)
    if encoding is None and not is_utf8(sample):
        raise UserError(
            f"{file} is not in a format that can be read: it is neither text nor Parquet, Arrow, xlsx, .npz, "
            "IDX, an image or an archive of those.\n"
            "Save it in one of these, or read it in a data.source function."
        )
    if encoding in (None, "ascii", "utf-8"):
        return "utf-8"
    if key not in findings.guesses:
        findings.guesses[key] = encoding
        text = tidy(evidence[:400].decode(encoding, "replace"))[:60]
        findings.warnings.append(
            f"{file} is not UTF-8, and is read as {encoding}, which gives: {text}\n"
            "If that is garbled, name the encoding with data.encoding, or save the file as UTF-8."
        )
    return encoding


def is_utf8(data: bytes) -> bool:
    try:
        pa.array([data], pa.large_binary()).cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True


def _detected(evidence: bytes) -> str | None:
    if is_old_chardet():
        return guess_with_old_chardet(evidence)
    import chardet

    return chardet.detect(evidence, prefer_superset=True, compat_names=False)["encoding"]


def _recorded(options: ReadOptions, key: str, evidence: bytes) -> str | None:
    """What the run guessed for this text. New text is taken to be in the run's encoding if it can be."""
    if key in options.guesses:
        return options.guesses[key]
    for encoding in options.guesses.values():
        if encoding.startswith(("utf-16", "utf-32")) == _is_wide(evidence):
            with suppress(UnicodeError):
                codecs.getincrementaldecoder(encoding)().decode(evidence)
                return encoding
    return None


def _beyond_ascii(sample: bytes, encoding: str, errors: str = "replace") -> str:
    """A character that the sample's end cuts in two is left out."""
    text = codecs.getincrementaldecoder(encoding)(errors).decode(sample, len(sample) < 4096)
    return re.sub("[\0-\x7f]+", "", text)


def _is_utf8_but_for_damage(sample: bytes) -> bool:
    """A few broken bytes make bad rows, and do not turn all the other rows into another script."""
    text = _beyond_ascii(sample, "utf-8", "orchestrator.mark")
    return text.count("\udcff") <= len(text) / 5


def _first_rules_guess(sample: bytes) -> str | None:
    """Runs under the first rules recorded no encoding, so only this gives them their own text again."""
    as_korean = _beyond_ascii(sample, "cp949")[:5000]
    hangul = sum(len(letter.encode("euc_kr")) == 2 for letter in re.findall("[가-힣ㄱ-ㅣ]", as_korean))
    hanja = len(re.findall("[\u4e00-\u9fff\uf900-\ufaff]", as_korean))
    if hangul > 0.6 * len(as_korean) and hanja <= 0.15 * len(as_korean):
        return "cp949"
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{3,}", sample)))
    as_western = _beyond_ascii(sample, "cp1252")
    is_western = in_runs <= len(as_western) / 4 and as_western.count("\ufffd") <= len(as_western) / 100
    return "cp1252" if is_western else None
