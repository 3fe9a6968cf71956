"""A class for each pixel, from a mask that is resized with its image."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps

from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.columns.images import ImageColumn, Unreadable, images_in
from orchestrator.data.columns.kinds import Planner
from orchestrator.data.columns.target import PREDICTION, Columns, LabelledTarget, side_by_side
from orchestrator.data.fields import Field
from orchestrator.data.read.tables.image_paths import located
from orchestrator.data.read.tables.pieces import Chunk
from orchestrator.errors import UserError

MOST_CLASSES = 256
_COLOUR = 1 << 24  # added to a colour's code, which sets it apart from the values of grey masks
_ORIENTATION = 0x0112
_TURNED = (5, 6, 7, 8)  # EXIF's tag, and its values that swap the sides


@dataclass(frozen=True)
class MaskTarget(LabelledTarget):
    """A class is named by its pixel value or palette index, or by its colour as #rrggbb."""

    image: str = ""
    shape: Sequence[int] = ()

    kind = "mask"
    names_files = True

    @classmethod
    def planned(cls, names: Sequence[str], inputs: Sequence[Column], planner: Planner) -> Self:
        if len(inputs) != 1 or not isinstance(inputs[0], ImageColumn):
            raise UserError(
                "A mask is learned from one column of images.\nName it with data.inputs=[COLUMN]."
            )
        return cls(names[0])

    def count_labels(self, chunk: Chunk) -> Counter[Any]:
        counts = Counter[str]()
        for cell in images_in(located(chunk, self.name)):
            with suppress(Unreadable):  # `encode` rejects the row
                counts.update(map(_label, _distinct(_codes(cell)).tolist()))
        return counts

    def with_labels(self, counts: Counter[Any]) -> Self:
        if not counts:
            return replace(self, values=self.values or ["0"])  # so that `encode` can name the first bad row
        if not 2 <= len({*counts, *self.values}) <= MOST_CLASSES:
            raise UserError(
                f"The masks of {self.name} have {len(counts):,} different values, and need 2 to "
                f"{MOST_CLASSES}.\n"
                "Save them as PNG, with one value or colour for each class and no smoothed edges."
            )
        return super().with_labels(counts)

    def aligned_with(self, inputs: Sequence[Column]) -> Self:
        (image,) = inputs
        assert isinstance(image, ImageColumn)
        return replace(self, image=image.name, shape=list(image.shape[:2]))

    def cells(self, chunk: Chunk) -> pa.Array:
        return side_by_side(located(chunk, self.image), located(chunk, self.name))

    def field(self) -> Field:
        return Field("mask", tuple(self.shape), "uint8", (len(self.values),))

    def encode(self, cells: pa.Array) -> Encoded:
        masks = np.zeros((len(cells), *self.shape), np.uint8)
        rejected = {}
        pairs = zip(images_in(cells.field(0)), images_in(cells.field(1)), strict=True)
        for row, (image, mask) in enumerate(pairs):
            try:
                masks[row] = self._resized(_codes(mask), _size(image))
            except Unreadable as error:
                rejected[row] = f"the mask cannot be used ({error})"
        return Encoded(masks, rejected)

    def predictions(self, outputs: Columns) -> Columns:
        if "mask" not in outputs:
            return {}
        labels = np.array(self.values, object)
        if all(map(str.isdecimal, self.values)):
            labels = labels.astype(np.int32)
        return {PREDICTION: labels[outputs.pop("mask")]}

    def describe(self) -> str:
        return f"mask of {len(self.values):,} classes"

    def _resized(self, codes: np.ndarray, size: tuple[int, ...] | None) -> np.ndarray:
        if size is not None and size != codes.shape:
            raise Unreadable(f"it is {codes.shape[1]}x{codes.shape[0]}, and its image is {size[1]}x{size[0]}")
        distinct = _distinct(codes)
        ids = self.indices(map(_label, distinct.tolist()))
        if (ids < 0).any():
            raise Unreadable(f"its value {_label(distinct[ids < 0][0])} is not one of the run's classes")
        # The nearest pixel, as a blend of two classes would be a third.
        resized = Image.fromarray(codes).resize((self.shape[1], self.shape[0]), Image.Resampling.NEAREST)
        return ids[np.searchsorted(distinct, np.asarray(resized))]


def _distinct(codes: np.ndarray) -> np.ndarray:
    """Return the distinct codes. Masks come in long runs, so only the start of each is sorted."""
    flat = codes.ravel()
    return np.unique(flat[np.r_[True, flat[1:] != flat[:-1]]])


def _size(cell: Any) -> tuple[int, ...] | None:
    """Return an image's height and width as it is shown.

    None if it cannot be read, which its column reports.
    """
    if isinstance(cell, list | np.ndarray):
        return np.shape(cell)[:2]
    with suppress(Unreadable), ImageColumn("").opened(cell) as image:
        if image.getexif().get(_ORIENTATION) in _TURNED:
            return image.size
        return image.height, image.width
    return None


def _codes(cell: Any) -> np.ndarray:
    """Return int32 [height, width], with one number for each value or colour."""
    if isinstance(cell, list | np.ndarray):
        try:
            values = np.asarray(cell, np.float64)
        except (ValueError, TypeError):
            raise Unreadable("it is no array of numbers") from None
    else:
        with ImageColumn("").opened(cell) as image:
            if image.format == "JPEG":
                raise Unreadable("it is a JPEG, whose compression blurs the classes: save it as PNG")
            shown = ImageOps.exif_transpose(image)
            if len(shown.getbands()) > 1:
                shown = shown.convert("RGB")
            values = np.asarray(shown)
    if values.shape[2:] == (1,):
        values = values[..., 0]
    is_whole = values.dtype.kind != "f" or (values == np.trunc(values)).all()
    if values.ndim < 2 or values.shape[2:] not in ((), (3,)) or not values.size or not is_whole:
        raise Unreadable("it is no array of [height, width] whole numbers")
    if values.min() < 0 or values.max() >= _COLOUR:
        raise Unreadable(f"it has values outside 0 to {_COLOUR - 1:,}")
    if values.ndim == 2:
        return values.astype(np.int32)
    red, green, blue = np.moveaxis(values.astype(np.int32), -1, 0)
    return np.where((red == green) & (red == blue), red, _COLOUR | red << 16 | green << 8 | blue)


def _label(code: int) -> str:
    if code >= _COLOUR:
        return f"#{code - _COLOUR:06x}"
    return str(code)
