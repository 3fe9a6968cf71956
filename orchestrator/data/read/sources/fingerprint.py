"""A hash of the source's bytes, remembered for as long as the files' sizes and times stay the same."""

import hashlib
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from orchestrator.data.read.sources.files import File
from orchestrator.data.read.tables.split_names import SPLIT_WORDS, split_in
from orchestrator.errors import UserError
from orchestrator.files import write_atomically
from orchestrator.runtime.devices.budget import usable_cores

# A file system's clock may tick this slowly, and hide a second write that soon after the first.
_CLOCK_TICK_SECONDS = 2
_QUICK_TO_HASH_BYTES = 200_000_000


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_states(files: Sequence[File]) -> list[tuple[int, int, int]]:
    statuses = (file.path.stat() for file in files)
    return [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]


def fingerprint(files: Sequence[File], cache_dir: Path) -> str:
    """Hash the files. Their names count only for what they say about the rows: class, split or partition."""
    states = file_states(files)
    state = digest_of(states)
    memo = cache_dir / "fingerprints" / digest_of([[str(file.path), file.parts] for file in files])[:32]
    with suppress(OSError, ValueError):
        remembered_state, remembered = memo.read_text(encoding="ascii").split()
        if remembered_state == state:
            return remembered
    recent = time.time() - max(modified for _, modified, _ in states) / 1e9 < _CLOCK_TICK_SECONDS
    cores = usable_cores()
    step = max(1, len(files) // (8 * cores))
    with ThreadPoolExecutor(cores) as pool:
        # A task for each of a million small images would cost more than hashing them.
        shares = [files[start : start + step] for start in range(0, len(files), step)]
        hashed = pool.map(lambda share: list(map(file_digest, share)), shares)
        digests = [digest for share in hashed for digest in share]
    # Runs are found by the hash, so it keeps to the plain words for splits, whatever the layouts learn.
    meanings = [[*file.folder, split_in(file.parts[-1], SPLIT_WORDS.get)] for file in files if len(files) > 1]
    result = digest_of([digests, meanings])
    if not recent or sum(size for size, _, _ in states) > _QUICK_TO_HASH_BYTES:
        with suppress(OSError):
            write_atomically(memo, f"{state} {result}")
    return result


def file_digest(file: File) -> str:
    try:
        with file.path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {file.name}: {error.strerror}.\nCheck its permissions.") from None
