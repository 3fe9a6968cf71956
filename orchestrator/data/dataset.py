"""Prepared data, ready to train on: its store's files, its description, and its drift from a kept scaling."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.cells import cell_len, set_cell_size

from orchestrator.data.cache import cache
from orchestrator.data.cache.arrays import ArrayRows, Arrays, Ragged, id_type, map_array
from orchestrator.data.columns.numeric import Standardised
from orchestrator.data.columns.preprocessor import Preprocessor
from orchestrator.data.fields import SPLITS, TARGET, Field, Rows
from orchestrator.runtime.devices.budget import usable_memory
from orchestrator.terminal import count, duration, listed

SET_ASIDE_FILE = "set-aside.jsonl"
_MOST_LISTED = 30
_DRIFT_ROWS = 1000
# In standard deviations. The rows that a scaling was fitted to have their median within 1, and the middle 80%
# within 3 of it, whatever their distribution.
_FAR_SHIFT = 3
_FAR_SPREAD = 5
_NARROW_SPREAD = 0.01


@dataclass(frozen=True)
class Report:
    """What happened to the rows and columns. Rows read are those used, set aside and beyond `data.limit`."""

    rows_read: int = 0
    set_aside: int = 0
    beyond_limit: int = 0
    seconds: float = 0.0
    ignored: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    layout: str = ""
    left_out: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Dataset:
    """The splits of a store.

    Attributes:
        content_fingerprint: The fingerprint without what the files' names decided.
        partial_fingerprints: Those that leave out the names or the side files, each with the validation
            fingerprint that goes with it.
        rows_digest: A digest of the encoded rows and their splits.
    """

    splits: dict[str, Rows]
    preprocessor: Preprocessor
    fingerprint: str
    validation_fingerprint: str
    cached: bool
    folder: Path
    report: Report
    content_fingerprint: str
    partial_fingerprints: dict[str, str]
    rows_digest: str

    def under_fingerprint(self, *recorded: str) -> "Dataset | None":
        """Return the data as a run knows it that has recorded one of these. None if that is other data."""
        if self.fingerprint in recorded:
            return self
        for fingerprint, validation in self.partial_fingerprints.items():
            if fingerprint in recorded:
                return replace(self, fingerprint=fingerprint, validation_fingerprint=validation)
        return None

    def summary(self) -> dict[str, Any]:
        report = self.report
        targets = self.preprocessor.targets
        return {
            "rows": {split: len(self.splits.get(split, ())) for split in SPLITS},
            "classes": self.preprocessor.classes,
            "cached": self.cached,
            "columns": self.preprocessor.kinds,
            "target": targets if len(targets) > 1 else self.preprocessor.target,
            "ignored": report.ignored,
            "layout": report.layout,
            "left_out": report.left_out,
            "rows_read": report.rows_read,
            "set_aside": report.set_aside,
            "set_aside_file": str(self.folder / SET_ASIDE_FILE) if report.set_aside else None,
            "beyond_limit": report.beyond_limit,
            "rows_per_s": report.rows_read / report.seconds,
            "fingerprint": self.fingerprint,
            "store": str(self.folder),
            "notes": report.remarks,
            "warnings": self.warnings(),
        }

    def headline(self) -> str:
        rows = ", ".join(f"{len(self.splits[split]):,} {split}" for split in SPLITS if split in self.splits)
        report = self.report
        speed = f"{duration(report.seconds)}, {report.rows_read / report.seconds:,.0f} rows/s"
        if self.cached:
            return f"Rows: {rows} (from the cache; prepared in {speed})"
        return f"Rows: {rows} (prepared in {speed})"

    def outline(self) -> list[str]:
        """Describe the data in short: the splits, the layout, the classes, and what is not used."""
        lines = {
            "Layout": self.report.layout,
            "Classes": listed(self.preprocessor.classes, 10),
            "Left out": listed([*self.report.left_out, *self.report.ignored], 5),
        }
        return [self.headline(), *(f"{title}: {text}" for title, text in lines.items() if text)]

    def description(self) -> list[str]:
        """List each column with its kind, and what else the user should know about how the data was read."""
        preprocessor = self.preprocessor
        kinds = [(column.name, column.describe()) for column in preprocessor.columns]
        kinds += [(name, f"ignored: {why}") for name, why in self.report.ignored.items()]
        if len(kinds) > _MOST_LISTED:
            shown = _MOST_LISTED - 1
            kinds[shown:] = [("...", f"{len(kinds) - shown:,} more, which prepare --json lists")]
        if target := preprocessor.target_column:
            kind = f"target, {target.describe()}"
            if preprocessor.classes:
                kind += f": {listed(preprocessor.classes, 10)}"
            kinds.append((listed(target.sources, 3), kind))
        if weight := preprocessor.weight_column:
            kinds.append((weight.name, weight.describe()))
        width = max(cell_len(name) for name, _ in kinds)
        lines = [f"  {set_cell_size(name, width)}  {kind}" for name, kind in kinds]
        if self.report.layout:
            lines.insert(0, f"Layout: {self.report.layout}")
        return lines + self.report.remarks

    def warnings(self) -> list[str]:
        warnings = list(self.report.warnings)
        if self.report.set_aside:
            rows = count(self.report.set_aside, "bad row was", "bad rows were")
            warnings.append(f"{rows} set aside in {self.folder / SET_ASIDE_FILE}")
        return warnings


def stored_type(field: Field) -> str:
    if field.ragged:
        return id_type(field.sizes[0])
    return field.dtype


def array_files(folder: Path, position: int) -> tuple[Path, Path]:
    """Return the files of a field's values and offsets. Fields go by position, since users name them."""
    return folder / f"{position}.values", folder / f"{position}.offsets"


def mapped_arrays(folder: Path, preprocessor: Preprocessor, scattered: bool = True) -> Arrays:
    arrays: Arrays = {}
    for position, (name, spec) in enumerate(preprocessor.fields.items()):
        values, offsets = array_files(folder, position)
        shape = tuple(size for size in spec.shape if size is not None)
        array = map_array(values, stored_type(spec), shape, scattered=scattered)
        if spec.ragged:
            arrays[name] = Ragged(array, map_array(offsets, "int64", scattered=scattered))
        else:
            arrays[name] = array
    return arrays


def open_store(folder: Path, cached: bool) -> Dataset | None:
    """Return the store's data, or None unless it is whole."""
    manifest = cache.manifest(folder)
    if manifest is None:
        return None
    try:
        if any((folder / name).stat().st_size != size for name, size in manifest["sizes"].items()):
            return None
        preprocessor = Preprocessor.load(folder)
        scattered = sum(manifest["sizes"].values()) > usable_memory() / 2
        arrays = mapped_arrays(folder, preprocessor, scattered)
        indexes = {split: map_array(folder / f"{split}.rows", "int64") for split in SPLITS}
    except FileNotFoundError:
        return None
    splits: dict[str, Rows] = {
        split: ArrayRows(arrays, index) for split, index in indexes.items() if len(index)
    }
    cache.mark_in_use(folder, splits["train"])
    return Dataset(
        splits=splits,
        preprocessor=preprocessor,
        fingerprint=manifest["fingerprint"],
        validation_fingerprint=manifest["validation_fingerprint"],
        cached=cached,
        folder=folder,
        report=Report(**manifest["report"]),
        content_fingerprint=manifest["content_fingerprint"],
        partial_fingerprints=manifest["partial_fingerprints"],
        rows_digest=manifest["rows_digest"],
    )


def rows_digest(folder: Path, files: Iterable[str]) -> str:
    """Return a checksum of the arrays and the splits among a store's files."""
    checksum = 0
    for name in sorted(files):
        if name.endswith((".values", ".offsets", ".rows")):
            checksum = zlib.crc32(name.encode(), checksum)
            with (folder / name).open("rb") as file:
                while block := file.read(1 << 20):
                    checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"


@dataclass(frozen=True)
class Drift:
    """How far a column's values lie from the scaling that was kept for it.

    Attributes:
        median: Their median, in the column's own units.
        shift: The median's distance from the kept mean, in standard deviations like the next two.
        spread: Half the range of their middle 80%.
        extent: Half their whole range.
    """

    name: str
    median: float
    mean: float
    scale: float
    shift: float
    spread: float
    extent: float

    @property
    def is_far(self) -> bool:
        return self.shift > _FAR_SHIFT or self.spread > _FAR_SPREAD

    @property
    def is_squeezed(self) -> bool:
        """Whether the values hardly vary. Rare outliers do this to the rows of the scaling too."""
        return self.spread > 0 and self.extent < _NARROW_SPREAD

    def __str__(self) -> str:
        return (
            f"{self.name} lies at {self.median:.4g} ± {self.spread * self.scale:.3g}, "
            f"and is scaled for {self.mean:.4g} ± {self.scale:.3g}"
        )


def measure_drift(dataset: Dataset) -> list[Drift]:
    """Measure each scaled column, the target included, on a sample of the training rows."""
    preprocessor = dataset.preprocessor
    rows = dataset.splits["train"]
    inputs = [column for column in preprocessor.columns if isinstance(column, Standardised)]
    target = preprocessor.target_column
    if not inputs and not isinstance(target, Standardised):
        return []
    batch = rows.take(np.unique(np.linspace(0, len(rows) - 1, _DRIFT_ROWS).astype(np.int64)))
    drifts = []
    start = 0
    for column in inputs:
        end = start + len(column.mean)
        values = batch["numbers"][:, start:end]
        if column.marks_missing:
            values = values[batch["numbers"][:, end] == 0]
            end += 1
        start = end
        if len(values):
            drifts.append(_drift(column, values))
    if isinstance(target, Standardised):
        drifts.append(_drift(target, batch[TARGET].reshape(len(batch[TARGET]), -1)))
    return drifts


def _drift(column: Standardised, values: np.ndarray) -> Drift:
    """Measure one column. Of a vector, the position that is farthest off counts."""
    least, low, median, high, most = np.percentile(values.astype(np.float64), [0, 10, 50, 90, 100], axis=0)
    spread = (high - low) / 2
    at = int(np.maximum(abs(median) / _FAR_SHIFT, spread / _FAR_SPREAD).argmax())
    mean = column.mean[at]
    scale = column.scale[at]
    extent = (most[at] - least[at]) / 2
    return Drift(column.name, mean + median[at] * scale, mean, scale, abs(median[at]), spread[at], extent)
