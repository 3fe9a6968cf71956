"""Zip and tar archives, which are unpacked and then read as folders."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from orchestrator.data.disk import require_room
from orchestrator.errors import UserError


def unpack(path: Path, file: str, folder: Path) -> None:
    """Only plain files are taken, and only into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        for name, size, content in _members(path):
            parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
            destination = folder.joinpath(*parts)
            if ".." in parts or not destination.is_relative_to(folder):
                raise UserError(f"{file} holds a path that leads out of the archive: {name}.\nPack it again.")
            require_room(folder, size, f"Unpacking {name} from {file}")
            destination.parent.mkdir(parents=True, exist_ok=True)
            with content, destination.open("wb") as output:
                shutil.copyfileobj(content, output)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(
            f"{file} cannot be unpacked ({error}).\nCopy it again, or unpack it yourself."
        ) from None


def _members(path: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    if tarfile.is_tarfile(path):
        with tarfile.open(path) as tar:
            for member in tar:
                if member.isfile() and (content := tar.extractfile(member)):
                    yield member.name, member.size, content
    else:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if not entry.is_dir():
                    yield _zip_name(entry), entry.file_size, archive.open(entry)


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Windows and macOS write names in the local encoding, and do not say which."""
    if not entry.flag_bits & 0x800:
        for encoding in ("utf-8", "cp949"):
            try:
                return entry.filename.encode("cp437").decode(encoding)
            except UnicodeError:
                continue
    return entry.filename
