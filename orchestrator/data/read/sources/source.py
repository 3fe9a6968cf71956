"""Where the rows come from: the user's files, a built-in data set, or the user's own function."""

import itertools
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrator.config.data import DataSettings
from orchestrator.data.cache.cache import cache_folder
from orchestrator.data.read.sources.builtin import PACKAGED, builtin_files
from orchestrator.data.read.sources.download import copies_of, fetched, is_address, public, require_checksum
from orchestrator.data.read.sources.files import NO_DATA, File, list_files
from orchestrator.data.read.sources.fingerprint import digest_of, file_states, fingerprint
from orchestrator.data.read.sources.layouts.listing import Listing, Parts
from orchestrator.data.read.sources.layouts.registry import read_files
from orchestrator.data.read.tables.pieces import Findings, ReadOptions, memory_pieces
from orchestrator.errors import UserError


@dataclass(frozen=True)
class Source:
    """The files of a run's data.

    Attributes:
        files: The files by the split that they were given for.
        label: Tells sources apart, whatever their bytes.
    """

    settings: DataSettings
    files: dict[str, list[File]]
    fingerprint: str
    label: str
    states: list[tuple[int, int, int]]
    strays: list[File]

    @property
    def local_path(self) -> str | None:
        """`data.path`, or the place of its download."""
        path = self.settings.path
        if not path:
            return None
        if is_address(path):
            return str(self.files["train"][0].path)
        return os.path.expanduser(path)

    @property
    def all_files(self) -> list[File]:
        return list(itertools.chain(*self.files.values()))

    @property
    def names_digest(self) -> str:
        """A hash of the names that a layout reads and the fingerprint leaves out, for the store's key.

        What they mean is known only once they are read, and then joins the data set's fingerprint. A lone
        table's folder counts if images are looked for beside it.
        """
        settings = self.settings
        has_images = "image" in (settings.input_kind, *settings.kind_by_column().values())
        names: list[Any] = []
        for files in self.files.values():
            if len(files) > 1:
                names.append([file.parts for file in files])
            elif has_images:
                names.append(os.path.dirname(files[0].name))
            else:
                names.append(False)
        return digest_of(names)

    def parts(self, options: ReadOptions, scratch: Path, findings: Findings, own: Parts | None) -> Parts:
        """Yield pieces with their split. Those of the user's function, `own`, replace the training files."""
        findings.leave_out([file.name for file in self.strays], NO_DATA)
        for role in dict.fromkeys(["train", *self.files]):
            if role == "train" and own is not None:
                parts = own
            elif role == "train" and self.settings.path is None and self.settings.source in PACKAGED:
                chunks = PACKAGED[str(self.settings.source)](self.files[role], findings.remarks)
                parts = iter([(split, memory_pieces(chunk)) for split, chunk in chunks.items()])
            else:
                parts = read_files(Listing(self.files[role], role, options, scratch, findings))
            for split, pieces in parts:
                if split == role or split not in self.files:
                    yield split, pieces
                else:
                    findings.remarks.append(
                        f"data.{split}_path replaces the {split} rows that come with the training data."
                    )


def find_source(settings: DataSettings, cache_dir: Path) -> Source:
    downloads = cache_dir / "downloads"
    locations = {"train": settings.path, "validation": settings.validation_path, "test": settings.test_path}
    files = {}
    strays = list[File]()
    if settings.path is None and not settings.source_function:
        if settings.source is None:
            raise UserError(
                "There is no data to read.\nPass data.path=FILE, or a folder, a glob or an address."
            )
        files["train"] = builtin_files(str(settings.source), settings.language, downloads)
    for role, location in locations.items():
        if location is not None:
            checksum = settings.checksum if role == "train" else None
            files[role] = _files_at(location, checksum, downloads, strays)
    if settings.checksum and settings.path is None:
        raise UserError(
            "data.checksum is that of the file at data.path, which is not set.\nSet both or neither."
        )
    label = [settings.source_function, public(settings.path)] if settings.path else settings.source
    states = file_states(list(itertools.chain(*files.values())))
    digests = {role: fingerprint(members, cache_dir) for role, members in files.items()}
    return Source(settings, files, digest_of(digests), digest_of(label), states, strays)


def with_own_downloads(settings: DataSettings, wanted: str | None) -> DataSettings:
    """Replace each address that lost its query in a run's stored settings by the run's own download.

    That is the one which gives the fingerprint `wanted`. Where none does, the settings stay as they are.
    """
    cache_dir = cache_folder(settings.cache_dir)
    copies = {
        key: found
        for key in ("path", "validation_path", "test_path")
        if (found := copies_of(getattr(settings, key) or "", cache_dir / "downloads"))
    }
    if not copies:
        return settings
    for files in itertools.product(*copies.values()):
        paths: dict[str, Any] = dict(zip(copies, map(str, files), strict=True))
        candidate = replace(settings, checksum=None, **paths)
        if find_source(candidate, cache_dir).fingerprint == wanted:
            return candidate
    return settings


def _files_at(location: str, checksum: str | None, downloads: Path, strays: list[File]) -> list[File]:
    if is_address(location):
        return [fetched(location, downloads, checksum)]
    files = list_files(location, strays=strays)
    if checksum and len(files) > 1:
        raise UserError(
            f"data.checksum is that of one file, and {location} holds {len(files):,}.\n"
            "Name one file, or leave data.checksum out."
        )
    require_checksum(files[0].path, files[0].name, checksum)
    return files
