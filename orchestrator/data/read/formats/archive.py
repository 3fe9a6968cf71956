"""Zip and tar archives, which are unpacked and then read as folders."""

import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path, PurePosixPath
from typing import IO

from orchestrator.data.cache.cache import require_room
from orchestrator.data.read.formats.data_file import DataFile, open_plain, refusing_damage
from orchestrator.errors import UserError

Members = Iterator[tuple[str, int, IO[bytes]]]
"""The name, size and content of each plain file."""


def unpack(packed: DataFile, folder: Path) -> None:
    """Copy the plain files of an archive into `folder`, and nowhere else."""
    path = packed.path
    with open_plain(path, packed.name) as stream:
        if not stream.seekable():
            path = packed.plain_path()
    folder.mkdir(parents=True, exist_ok=True)
    with (
        refusing_damage(f"{packed.name} cannot be unpacked", "Copy it again, or unpack it yourself."),
        open_plain(path, packed.name) as stream,
    ):
        members = _tar_members(stream) if tarfile.is_tarfile(path) else _zip_members(path)
        for name, size, content in members:
            destination = _destination(name, packed.name, folder)
            require_room(folder, size, f"Unpacking {name} from {packed.name}")
            destination.parent.mkdir(parents=True, exist_ok=True)
            with content, destination.open("wb") as output:
                shutil.copyfileobj(content, output)


def _destination(name: str, file: str, folder: Path) -> Path:
    parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
    destination = folder.joinpath(*parts)
    if ".." in parts or not destination.is_relative_to(folder):
        raise UserError(f"{file} holds a path that leads out of the archive: {name}.\nPack it again.")
    return destination


def _tar_members(stream: BufferedIOBase) -> Members:
    with tarfile.open(fileobj=stream, mode="r:") as tar:
        for member in tar:
            if member.isfile() and (content := tar.extractfile(member)):
                yield member.name, member.size, content
        # tarfile takes a header that it cannot read for the end. The true end is blocks of zeros.
        if stream.tell() < tar.offset + tarfile.BLOCKSIZE or any(stream.read(tarfile.BLOCKSIZE)):
            raise tarfile.ReadError("it is damaged or cut short")
    # A compressed file's checksum is compared only at its very end.
    while stream.read(1 << 20):
        pass


def _zip_members(path: Path) -> Members:
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if not entry.is_dir():
                yield _zip_name(entry), entry.file_size, archive.open(entry)


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Decode a member's name. Windows and macOS write it in the local encoding, and do not say which."""
    if not entry.flag_bits & 0x800:
        for encoding in ("utf-8", "cp949"):
            try:
                return entry.filename.encode("cp437").decode(encoding)
            except UnicodeError:
                continue
    return entry.filename
