"""Files that are whole or absent after a crash, and that carry their format's version."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from orchestrator.errors import UserError

UNFINISHED_SUFFIX = ".unfinished"


def workspace() -> Path:
    """Where this working folder keeps its run folders, sweeps and caches."""
    return Path.cwd() / ".orchestrator"


def unfinished_name(path: Path) -> Path:
    """A unique sibling of `path` to write to before renaming."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{UNFINISHED_SUFFIX}")


def write_atomically(path: Path, content: bytes | str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = unfinished_name(path)
    try:
        with unfinished.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Make renames in `folder` survive a power cut. Windows cannot open a folder, and needs no such call."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_versioned(path: Path, version: int, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format": version, **content}, ensure_ascii=False, indent=1))


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(path.read_bytes())
    refuse_newer_format(path, content.pop("format"), version)
    return content


def refuse_newer_format(what: object, found: int, known: int) -> None:
    if found > known:
        raise UserError(
            f"{what} has format version {found}, and this release reads up to version {known}.\n"
            "Upgrade orchestrator to open it."
        )
