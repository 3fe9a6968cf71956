"""Any name and value, in a form that MLflow accepts. One refused key would lose its whole batch."""

import functools
import hashlib
import json
import posixpath
import re

LONGEST_PARAM, LONGEST_TAG, _LONGEST_KEY = 6000, 8000, 250
_REFUSED = re.compile(r"[^/\w.\- ]")


@functools.lru_cache(maxsize=4096)
def safe_key(name: str) -> str:
    """A name that has to change ends in a hash of the original, so that no two names merge."""
    is_plain_path = posixpath.normpath(name) == name and not name.startswith(("..", "/")) and name != "."
    if is_plain_path and len(name) <= _LONGEST_KEY and not _REFUSED.search(name):
        return name
    parts = [part.strip(".") for part in _REFUSED.sub("_", name).split("/")]
    readable = "/".join(filter(None, parts))[: _LONGEST_KEY - 9]
    return f"{readable}_{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:8]}"


def safe_value(value: object, longest: int) -> str:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    text = text.replace("\0", "").encode(errors="replace").decode()
    return text if len(text) <= longest else f"{text[: longest - 1]}…"
