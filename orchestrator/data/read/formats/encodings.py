"""Turn text into UTF-8, from the encoding that `data.encoding` names, or else the one that chardet finds."""

import codecs
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from orchestrator.compat.chardet import guess_with_old_chardet, is_old_chardet
from orchestrator.data.read.tables.names import tidy
from orchestrator.data.read.tables.pieces import Findings, ReadOptions
from orchestrator.errors import UserError

UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
BROKEN_BYTES = "it holds bytes that the file's encoding does not allow"
_SAMPLE_BYTES = 65_536
_SAMPLE_WORDS = 200
# Right guesses from one or two words scored 0.02 or more, and UTF-8 with a broken byte below 0.01.
_LEAST_CONFIDENCE = 0.01


def as_utf8(blocks: Iterable[bytes], file: str, options: ReadOptions, findings: Findings) -> Iterator[bytes]:
    """Decode the blocks of a file. Bytes that the encoding forbids come out as invalid UTF-8.

    Raises:
        UserError: The file is no text, or its encoding cannot be told.
    """
    blocks = iter(blocks)
    data = next(blocks, b"")
    # Until the first byte beyond ASCII, there is nothing to tell an encoding by.
    while not options.encoding and data and data.isascii() and not _is_wide(data):
        yield data
        data = next(blocks, b"")
    following = next(blocks, b"")
    encoding = encoding_of(data + following[:4096], file, options, findings)
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape")
    is_utf8_already = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
    mark = codecs.BOM_UTF8
    while data:
        if not is_utf8_already:
            try:
                data = decoder.decode(data, not following).encode(errors="surrogatepass")
            except UnicodeError as error:
                raise UserError(
                    f"{file} cannot be read as {encoding} ({error}).\n"
                    "Correct data.encoding, or save the file as UTF-8."
                ) from None
        yield data.removeprefix(mark)
        mark = b""
        data = following
        following = next(blocks, b"")


def encoding_of(data: bytes, file: str, options: ReadOptions, findings: Findings) -> str:
    """Return the encoding of a file that starts with `data`. A guess is shown and recorded in `findings`."""
    if options.encoding:
        return options.encoding
    # A run's later files may be too short to guess from, so they are Unicode or as its first ones were.
    known = options.guesses
    encoding: str | None
    if len(known) == 1:
        encoding = detect(data, UNICODE) or known[0]
    elif known:
        encoding = detect(data, [*UNICODE, *known]) or known[0]
    else:
        encoding = detect(data)
    if encoding is None:
        raise UserError(
            f"{file} is not in a format that can be read: it is neither text in a clear encoding, "
            "nor Parquet, Arrow, xlsx, .npz, IDX, an image or an archive of those.\n"
            "If it is text, set data.encoding, such as cp949, or utf-8 if only some of its bytes are broken. "
            "Else save it in one of these formats, or read it in a data.source function."
        )
    if encoding not in UNICODE and encoding not in findings.guesses:
        findings.guesses.append(encoding)
        text = tidy(_sample(data)[:400].decode(encoding, "replace"))[:60]
        findings.warnings.append(
            f"{file} is not UTF-8, and is read as {encoding}, which gives: {text}\n"
            "If that is garbled, name the encoding with data.encoding, or save the file as UTF-8."
        )
    return encoding


def detect(data: bytes, candidates: Sequence[str] | None = None) -> str | None:
    """Return chardet's answer, or None if it has none."""
    sample = _sample(data)
    if not sample:
        return "utf-8"
    if is_old_chardet():
        return guess_with_old_chardet(sample, candidates)
    import chardet

    found = chardet.detect(
        sample,
        prefer_superset=True,
        compat_names=False,
        include_encodings=candidates,
        no_match_encoding=None,
    )
    if found["confidence"] >= _LEAST_CONFIDENCE:
        return found["encoding"]
    return None


def _sample(data: bytes) -> bytes:
    """Return the first distinct words beyond ASCII.

    Numbers and repeats mislead chardet. Of 48 tables with a few such labels it misread 29 from their
    plain bytes, and 5 from these words.
    """
    if _is_wide(data):
        return data[:_SAMPLE_BYTES]
    first = re.search(rb"[\x80-\xff]", data)
    if first is None:
        return b""
    start = max(data.rfind(b"\n", 0, first.start()) + 1, first.start() - 100)
    words = re.split(rb"[\0-/:-?]+", data[start : start + _SAMPLE_BYTES])
    distinct = dict.fromkeys(word for word in words if not word.isascii())
    return b" ".join(itertools.islice(distinct, _SAMPLE_WORDS))


def _is_wide(data: bytes) -> bool:
    """Return whether the first line has a zero byte, as in UTF-16 and UTF-32, which have no words to cut."""
    line, _, rest = data[:4096].partition(b"\n")
    return b"\0" in line + rest[:1]
