"""Files at an http(s) address: fetched once, checked, and never named with their credentials."""

import hashlib
import os
import re
import sys
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from orchestrator.data.cache.cache import holding, require_room
from orchestrator.data.progress import ProgressBar
from orchestrator.data.read.sources.files import File
from orchestrator.errors import UserError
from orchestrator.redaction import HIDDEN

TIMEOUT_SECONDS = (10, 60)
_USER_INFO = re.compile(r"(?<=://)[^/]*@")
_POOCH_TEMPORARY_FILES = "tmp????????"
_CHECKSUM_ADVICE = (
    "The file is damaged or has changed. If the change is intended, give data.checksum the new value."
)


def is_address(location: str) -> bool:
    return re.match(r"(?i)[a-z][a-z0-9+]+://", location) is not None


def public(address: str) -> str:
    """Return the address without its user and its query, either of which may be a credential."""
    return re.split("[?#]", _USER_INFO.sub("", address))[0]


def fetched(address: str, downloads: Path, checksum: str | None = None, folder: str | None = None) -> File:
    """Return the file from the cache in `downloads`, and download it first if it is missing.

    A file that the user has put there is taken, if its checksum fits.
    """
    _require_http(address)
    path = _cache_path(address, downloads / (folder or _short_hash(public(address))))
    path.parent.mkdir(parents=True, exist_ok=True)
    with holding(path.with_name(".lock"), f"Waiting for another process that downloads {path.name}."):
        if not _is_cached(path, checksum):
            _remove_killed_downloads(path)
            _retrieve(address, path, checksum)
            if checksum:
                _receipt_path(path).write_bytes(_receipt(path, checksum))
    return File(path, path.name)


def copies_of(address: str, downloads: Path) -> list[Path]:
    """Return the downloads that a stored address may stand for, since it has lost its query."""
    if not address.endswith(f"?{HIDDEN}"):
        return []
    home = downloads / _short_hash(public(address))
    return sorted(home.glob(f"*/{_file_name(address)}"))


def require_checksum(path: Path, shown: str, checksum: str | None) -> None:
    """Refuse a local file that does not have this checksum."""
    if not checksum:
        return
    import pooch

    algorithm, _, expected = checksum.lower().rpartition(":")
    found = pooch.file_hash(path, algorithm or "sha256")
    if found != expected:
        raise UserError(f"{shown} has the checksum {found}, and {checksum} was expected.\n{_CHECKSUM_ADVICE}")


def _require_http(address: str) -> None:
    scheme = address.partition(":")[0]
    if scheme.lower() not in ("http", "https"):
        raise UserError(f"{scheme}:// addresses cannot be read.\nUse a path, or an http(s) address.")
    try:
        _ = urlsplit(address).port  # raises where a / ? or # in the password cuts the host short
    except ValueError:
        raise UserError(
            "The data's address is not valid.\nPercent-encode any / ? or # in its password."
        ) from None


def _cache_path(address: str, home: Path) -> Path:
    name = _file_name(address)
    query = urlsplit(address).query
    if not query:
        return home / name
    path = home / _short_hash(query) / name
    if query == HIDDEN:
        # A stored config has lost its query. The run's fingerprint tells whether this is the right file.
        return max(home.glob(f"*/{name}"), key=os.path.getmtime, default=path)
    return path


def _file_name(address: str) -> str:
    name = PurePosixPath(unquote(urlsplit(address).path)).name
    return re.sub(r"[^\w.=-]", "_", name).lstrip(".")[-100:] or "download"


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_cached(path: Path, checksum: str | None) -> bool:
    """Return whether the file is there, and has not changed since it passed this checksum.

    pooch would hash it again for each command, which takes 0.8 s a gigabyte.
    """
    if not path.exists():
        return False
    if not checksum:
        return True
    return _receipt_path(path).exists() and _receipt_path(path).read_bytes() == _receipt(path, checksum)


def _receipt_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.checked")


def _receipt(path: Path, checksum: str) -> bytes:
    status = path.stat()
    return f"{checksum} {status.st_size} {status.st_mtime_ns}".encode()


def _remove_killed_downloads(path: Path) -> None:
    for leftover in path.parent.glob(_POOCH_TEMPORARY_FILES):
        if leftover != path:
            leftover.unlink()


def _retrieve(address: str, path: Path, checksum: str | None) -> None:
    """Have pooch check the file, or else download it. Only the downloader sees the address's credentials."""
    import pooch

    def downloader(_public_address: str, temporary: str, _registry: None) -> None:
        # Only its owner can read pooch's temporary file, and a cache may be shared.
        os.remove(temporary)
        _download(address, temporary, path)

    log = pooch.get_logger()
    was_disabled = log.disabled
    log.disabled = True
    try:
        pooch.retrieve(public(address), checksum, fname=path.name, path=path.parent, downloader=downloader)
    except ValueError as mismatch:
        raise UserError(f"{public(address)}: {mismatch}\n{_CHECKSUM_ADVICE}") from None
    finally:
        log.disabled = was_disabled


def _download(address: str, temporary: str, path: Path) -> None:
    import pooch
    import requests

    # Without this header a server may compress the file on the way, or requests may unpack a .gz file.
    options = {"headers": {"Accept-Encoding": "identity"}, "timeout": TIMEOUT_SECONDS, "chunk_size": 1 << 20}
    try:
        with _DownloadProgress(path) as progress:
            pooch.HTTPDownloader(progressbar=progress, **options)(address, temporary, None)
    except (requests.RequestException, ValueError) as error:
        raise UserError(
            f"Could not download {public(address)}: {_cause_of(error)}.\n"
            f"Fetch it another way and put it at {path}, or point data.path at a copy of the data."
        ) from None


def _cause_of(error: Exception) -> str:
    """Say why a request failed. The error's own message holds the address with its query."""
    import requests

    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server answered with status {error.response.status_code}"
    causes = {
        requests.exceptions.SSLError: "its certificate is not trusted",
        requests.Timeout: "the server did not answer in time",
        requests.ConnectionError: "the server cannot be reached",
        requests.exceptions.ChunkedEncodingError: "the connection broke off",
    }
    for kind, cause in causes.items():
        if isinstance(error, kind):
            return cause
    return "the address is not valid"


class _DownloadProgress(ProgressBar):
    """The progress bar that pooch reports to. pooch sets `total` from the server's answer."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"Downloading {path.name}", None, "bytes")
        self._folder = path.parent

    def update(self, size: int) -> None:
        if not self.done:
            require_room(self._folder, self.total or 0, self.title)
        self.advance(min(size, (self.total or sys.maxsize) - self.done))

    def reset(self) -> None:
        pass

    def close(self) -> None:
        pass
