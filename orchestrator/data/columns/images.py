"""A column of images, given as paths, encoded bytes or arrays."""

import io
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps

from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.fields import Field
from orchestrator.data.read.formats.data_file import LFS_POINTER
from orchestrator.data.read.tables.arrays import is_list, is_tensor, tensor_values
from orchestrator.data.read.tables.image_paths import local_path, located
from orchestrator.data.read.tables.pieces import Chunk

MOST_PIXELS = 150_000_000
LARGEST_OWN_SIZE = 256
LARGEST_CHOSEN_SIZE = 128
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "F")
# Pillow would also open formats that it hands to other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF")
_USUAL_WHITES = {"integer files": [65_535], "integer arrays": [255], "float arrays": [1, 255]}

Shape = tuple[int, int, int]


class Unreadable(Exception):
    """Says why a cell gives no image."""


@dataclass(frozen=True)
class ImageSurvey:
    """The shapes of a column's images.

    `extremes` has the least and the greatest value of each sort of image that has more than 8 bits.
    """

    shapes: Counter[Shape]
    extremes: dict[str, tuple[float, float]]

    def __add__(self, other: "ImageSurvey") -> "ImageSurvey":
        extremes = self.extremes | other.extremes
        for sort in self.extremes.keys() & other.extremes.keys():
            values = (*self.extremes[sort], *other.extremes[sort])
            extremes[sort] = min(values), max(values)
        return ImageSurvey(self.shapes + other.shapes, extremes)

    @property
    def median_side(self) -> int:
        """Return the median of the images' shorter sides, or 0 if there are no images."""
        if not self.shapes:
            return 0
        sides = [min(shape[:2]) for shape in self.shapes]
        return int(np.median(np.repeat(sides, list(self.shapes.values()))))


@dataclass(frozen=True)
class ImageColumn(Column):
    """A column of images.

    `size` is the side that the user asked for, and `white` the brightest value of an array.

    `ranges` has the values that become 0 and 255, for the sorts of image whose training rows do not fill
    the usual range. Without them, float files are cut off at 255.
    """

    size: int | None = None
    white: float = 255
    shape: Sequence[int] = ()
    ranges: Mapping[str, Sequence[float]] | None = None

    kind = "image"
    measured = names_files = True

    def cells(self, chunk: Chunk) -> pa.Array:
        return located(chunk, self.name)

    def measure(self, cells: pa.Array) -> ImageSurvey:
        if is_tensor(cells):
            shapes = Counter({_shape_of(cells.type.shape): len(cells)})
            return ImageSurvey(shapes, _extremes(tensor_values(cells), "arrays"))
        survey = ImageSurvey(Counter(), {})
        shapes = Counter()
        for cell in cells.to_pylist():
            with suppress(Unreadable), self.opened(cell) as image:
                if isinstance(cell, list):
                    survey += ImageSurvey(Counter(), _extremes(np.asarray(cell), "arrays"))
                elif image.mode.startswith(("I", "F")):
                    survey += ImageSurvey(Counter(), _extremes(np.asarray(image), "files"))
                channels = 1 if image.mode in _GREY_MODES else 3
                shapes[image.height, image.width, channels] += 1
        return ImageSurvey(shapes, survey.extremes)

    def fitted(self, survey: ImageSurvey) -> Self:
        shapes = list(survey.shapes) or [(1, 1, 1)]
        sizes = {shape[:2] for shape in shapes}
        if self.size:
            height = width = self.size
        elif len(sizes) == 1 and max(shapes[0][:2]) <= LARGEST_OWN_SIZE:
            height, width = shapes[0][:2]
        else:
            height = width = min(survey.median_side, LARGEST_CHOSEN_SIZE)
        ranges = {
            sort: found for sort, ends in sorted(survey.extremes.items()) if (found := _range(sort, *ends))
        }
        return replace(self, shape=[height, width, max(shape[2] for shape in shapes)], ranges=ranges)

    def field(self) -> Field:
        return Field("image", tuple(self.shape), "uint8")

    def encode(self, cells: pa.Array) -> Encoded:
        given = images_in(cells)
        if is_tensor(cells) and self._fits(given.shape[1:]):
            return Encoded(self._as_bytes(given).reshape(len(cells), *self.shape))
        pixels = np.zeros((len(cells), *self.shape), np.uint8)
        rejected = {}
        for row, cell in enumerate(given):
            try:
                with self.opened(cell) as image:
                    pixels[row] = np.asarray(self._fitted_image(image)).reshape(self.shape)
            except Unreadable as error:
                rejected[row] = f"the image cannot be read ({error})"
        return Encoded(pixels, rejected)

    def describe(self) -> str:
        height, width, channels = self.shape
        colours = "grey" if channels == 1 else "colour"
        ranges = "".join(
            f", {sort} scaled from {low:g} to {high:g}" for sort, (low, high) in (self.ranges or {}).items()
        )
        return f"image, {width}x{height} {colours}{ranges} (data.image_size sets the size)"

    def _fits(self, shape: Sequence[int]) -> bool:
        return list(shape) == [math.prod(self.shape)] or _shape_of(shape) == tuple(self.shape)

    def _as_bytes(self, values: np.ndarray, held_in: str = "arrays") -> np.ndarray:
        if found := (self.ranges or {}).get(_sort(values, held_in)):
            scaled = (values.astype(np.float64) - found[0]) * (255 / (found[1] - found[0]))
            return np.nan_to_num(scaled).round().clip(0, 255).astype(np.uint8)
        if values.dtype == np.uint8 and self.white == 255:
            return values
        from_0_to_1 = values.dtype.kind == "f" and self.white == 255 and values.max(initial=0) <= 1
        white = self.white
        if from_0_to_1 or values.dtype == bool:
            white = 1
        return np.nan_to_num(values * (255 / white)).round().clip(0, 255).astype(np.uint8)

    @contextmanager
    def opened(self, cell: Any) -> Iterator[Image.Image]:
        try:
            with warnings.catch_warnings(action="ignore"), self._open(cell) as image:
                if image.width * image.height > MOST_PIXELS:
                    raise Image.DecompressionBombError
                yield image
        except Image.DecompressionBombError:
            raise Unreadable(f"it has more pixels than the limit of {MOST_PIXELS:,}") from None
        except Image.UnidentifiedImageError:
            if _is_lfs_pointer(_content(cell)):
                raise Unreadable("it is a Git LFS pointer: run git lfs pull in its repository") from None
            raise Unreadable(f"it is none of {', '.join(_FORMATS)}") from None
        except (OSError, ValueError, TypeError, SyntaxError, EOFError) as error:
            raise Unreadable(error) from None

    def _open(self, cell: Any) -> Image.Image:
        cell = _content(cell)
        if cell is None:
            raise ValueError("it is missing")
        if isinstance(cell, str):
            return Image.open(local_path(cell), formats=_FORMATS)
        if isinstance(cell, bytes):
            return Image.open(io.BytesIO(cell), formats=_FORMATS)
        values = self._as_bytes(np.asarray(cell))
        if self.shape and self._fits(values.shape):
            values = values.reshape(self.shape)
        if values.ndim not in (2, 3):
            raise ValueError(f"an array of shape {values.shape} is no image")
        if values.shape[2:] == (1,):
            values = values[..., 0]
        return Image.fromarray(values)

    def _fitted_image(self, image: Image.Image) -> Image.Image:
        self._shrink_decoding(image)
        image = ImageOps.exif_transpose(image)
        is_integer = image.mode.startswith("I")
        if self.ranges is not None and (image.mode == "F" or (is_integer and "integer files" in self.ranges)):
            image = Image.fromarray(self._as_bytes(np.asarray(image), "files"))
        elif is_integer:
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        mode = "L" if self.shape[2] == 1 else "RGB"
        return self._resized(image.convert(mode))

    def _shrink_decoding(self, image: Image.Image) -> None:
        """Decode a JPEG at a fraction of its size, which is many times quicker."""
        image.draft(None, (2 * max(self.shape[:2]),) * 2)

    def _resized(self, image: Image.Image) -> Image.Image:
        return image.resize((self.shape[1], self.shape[0]), Image.Resampling.BILINEAR)


def images_in(cells: pa.Array) -> Any:
    """Return something with one item for each row: an array, a path, bytes or a struct."""
    if is_tensor(cells):
        return tensor_values(cells)
    return cells.to_pylist()


def paths_in(cells: pa.Array) -> list[str]:
    """Return the paths in those cells that name a file, and do not hold the image themselves."""
    if is_tensor(cells) or is_list(cells.type):
        return []
    return [content for content in map(_content, cells.to_pylist()) if isinstance(content, str)]


def _sort(values: np.ndarray, held_in: str) -> str:
    """Name the sort of image. The name is empty for bytes and truth values, which need no scaling."""
    if values.dtype.kind == "f":
        return f"float {held_in}"
    if values.dtype.kind in "iu" and values.dtype != np.uint8:
        return f"integer {held_in}"
    return ""


def _extremes(values: np.ndarray, held_in: str) -> dict[str, tuple[float, float]]:
    if sort := _sort(values, held_in):
        finite = values[np.isfinite(values)]
        if finite.size:
            return {sort: (float(finite.min()), float(finite.max()))}
    return {}


def _range(sort: str, low: float, high: float) -> list[float] | None:
    """Return the values that become 0 and 255, or None where the usual range of this sort serves."""
    if low < 0:
        return [low, high if high > low else 0]
    if sort.startswith("integer"):
        high = 2 ** max(8, int(high).bit_length()) - 1
    elif high <= 1:
        high = 1
    elif 32 <= high <= 255:
        high = 255
    if high in _USUAL_WHITES.get(sort, ()):
        return None
    return [0, high]


def _is_lfs_pointer(content: Any) -> bool:
    if not isinstance(content, str):
        return False
    with open(local_path(content), "rb") as file:
        return file.read(len(LFS_POINTER)) == LFS_POINTER


def _content(cell: Any) -> Any:
    """Return a cell's image or path. Hugging Face data sets keep both in a struct."""
    if isinstance(cell, dict):
        return cell.get("bytes") or cell.get("path")
    return cell


def _shape_of(shape: Sequence[int]) -> Shape:
    height, width, channels = (*shape, 1, 1)[:3]
    return height, width, 1 if channels < 3 else 3
