"""Make keys and values fit what MLflow accepts."""

import functools
import hashlib
import json
import posixpath
import re

LONGEST_NAME = 250  # of a run, and of a key
LONGEST_PARAM = 6000
LONGEST_TAG = 8000
_REFUSED = re.compile(r"[^/\w.\- ]")


@functools.lru_cache(maxsize=4096)
def safe_key(name: str) -> str:
    """Return a key that MLflow accepts. A changed one ends in a hash, so that no two names merge."""
    is_plain_path = posixpath.normpath(name) == name and not name.startswith(("..", "/")) and name != "."
    if is_plain_path and len(name) <= LONGEST_NAME and not _REFUSED.search(name):
        return name
    parts = [part.strip(".") for part in _REFUSED.sub("_", name).split("/")]
    readable = "/".join(filter(None, parts))[: LONGEST_NAME - 9]
    return f"{readable}_{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:8]}"


def safe_value(value: object, longest: int = LONGEST_TAG) -> str:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    text = str(value).replace("\0", "").encode(errors="replace").decode()
    if len(text) > longest:
        return f"{text[: longest - 1]}…"
    return text
