"""Room on the disk: checked before large writes, and explained when it runs out all the same."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.errors import RunFailed, UserError, is_disk_full
from orchestrator.terminal import byte_size

_ADVICE = "Point data.cache_dir at a larger disk, or see what can go with: python -m orchestrator clean"


def require_room(folder: Path, size: float, what: str) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise UserError(
            f"{what} needs about {byte_size(size)}, and {folder} has {byte_size(free)} free.\n{_ADVICE}"
        )


@contextmanager
def explaining_failures(cache_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            raise RunFailed(
                f"The disk that holds {cache_dir} is full.\n{_ADVICE}\n"
                "The same command then continues from the pieces that are finished."
            ) from None
        if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR) and error.filename:
            path, fix = Path(error.filename), "Check its permissions."
            if path.is_relative_to(cache_dir) or cache_dir.is_relative_to(path):
                fix = "Point data.cache_dir at a folder that you can write to."
            raise UserError(f"Cannot use {error.filename}: {error.strerror}.\n{fix}") from None
        raise
