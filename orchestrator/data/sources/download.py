"""Files at an http(s) address: fetched once, checked, and never named with their credentials."""

import hashlib
import os
import re
import sys
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from orchestrator.data.progress import ProgressBar
from orchestrator.data.sources.files import File
from orchestrator.data.store.cache import holding, require_room
from orchestrator.errors import UserError
from orchestrator.files import UNFINISHED_SUFFIX
from orchestrator.redaction import HIDDEN

TIMEOUT_SECONDS = (10, 60)
_USER_INFO = re.compile(r"(?<=://)[^/]*@")


def is_address(location: str) -> bool:
    return re.match(r"(?i)[a-z][a-z0-9+]+://", location) is not None


def public(address: str) -> str:
    """Without the user and the query, either of which may be a credential."""
    return re.split("[?#]", _USER_INFO.sub("", address))[0]


def fetched(address: str, downloads: Path, checksum: str | None = None, folder: str | None = None) -> File:
    """The file, in `downloads`. One that the user put there is taken, if its checksum fits."""
    if not re.match(r"(?i)https?://", address):
        raise UserError(
            f"{address.partition(':')[0]}:// addresses cannot be read.\nUse a path, or an http(s) address."
        )
    try:
        parts = urlsplit(address)
        _ = parts.port  # raises where a / ? or # in the password cuts the host short
    except ValueError:
        raise UserError(
            "The data's address is not valid.\nPercent-encode any / ? or # in its password."
        ) from None
    name = re.sub(r"[^\w.=-]", "_", PurePosixPath(unquote(parts.path)).name).lstrip(".")[-100:] or "download"
    home = downloads / (folder or _short_hash(public(address)))
    path = home / (_short_hash(parts.query) if parts.query else "") / name
    if parts.query == HIDDEN:
        # A stored config has lost its query. The run's fingerprint tells whether this is the right file.
        path = max(home.glob(f"*/{name}"), key=os.path.getmtime, default=path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with holding(path.with_name(f".{name}.lock"), f"Waiting for another process that downloads {name}."):
        if not path.exists() or (checksum and not _was_checked(path, checksum)):
            # The lock makes this name ours, and a killed download leaves only one such file behind.
            unfinished = path.with_name(f".{name}{UNFINISHED_SUFFIX}")
            try:
                _download(address, unfinished, path)
                require_checksum(unfinished, public(address), checksum)
                unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)
    return File(path, name)


def copies_of(address: str, downloads: Path) -> list[Path]:
    """The downloads that a stored address may stand for, having lost its query."""
    home = downloads / _short_hash(public(address))
    return sorted(home.glob("*/[!.]*")) if address.endswith(f"?{HIDDEN}") else []


def require_checksum(path: Path, shown: str, checksum: str | None) -> None:
    if checksum and (found := _digest(path, checksum)) != checksum.lower().rpartition(":")[2]:
        raise UserError(
            f"{shown} has the checksum {found}, and {checksum} was expected.\n"
            "The file is damaged or has changed. If the change is intended, give data.checksum the new value."
        )


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _digest(path: Path, checksum: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, checksum.lower().rpartition(":")[0] or "sha256").hexdigest()


def _was_checked(path: Path, checksum: str) -> bool:
    """Whether the file fits the checksum. A large one is not hashed again while it stays as it is."""
    mark, status = path.with_name(f".{path.name}.checked"), path.stat()
    state = f"{checksum} {status.st_size} {status.st_mtime_ns}".encode()
    if mark.exists() and mark.read_bytes() == state:
        return True
    if _digest(path, checksum) != checksum.lower().rpartition(":")[2]:
        return False
    mark.write_bytes(state)
    return True


class _Meter(ProgressBar):
    """The progress bar that pooch reports to. pooch sets `total` from the server's answer."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"Downloading {path.name}", None, "bytes")
        self._folder = path.parent

    def update(self, size: int) -> None:
        if not self.done:
            require_room(self._folder, self.total or 0, self.title)
        self.advance(min(size, (self.total or sys.maxsize) - self.done))

    reset = close = lambda self: None


def _download(address: str, unfinished: Path, path: Path) -> None:
    import pooch
    import requests

    # Without this header a server may compress the file on the way, or requests may unpack a .gz file.
    options = {"headers": {"Accept-Encoding": "identity"}, "timeout": TIMEOUT_SECONDS, "chunk_size": 1 << 20}
    try:
        with _Meter(path) as meter:
            pooch.HTTPDownloader(progressbar=meter, **options)(address, unfinished, None)
    except (requests.RequestException, ValueError) as error:
        # The library's own message holds the address with its query.
        causes = {
            requests.exceptions.SSLError: "its certificate is not trusted",
            requests.Timeout: "the server did not answer in time",
            requests.ConnectionError: "the server cannot be reached",
            requests.exceptions.ChunkedEncodingError: "the connection broke off",
            Exception: "the address is not valid",
        }
        cause = next(text for kind, text in causes.items() if isinstance(error, kind))
        if isinstance(error, requests.HTTPError) and error.response is not None:
            cause = f"the server answered with status {error.response.status_code}"
        raise UserError(
            f"Could not download {public(address)}: {cause}.\n"
            f"Fetch it another way and put it at {path}, or point data.path at a copy of the data."
        ) from None
