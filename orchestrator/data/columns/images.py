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

Shape = tuple[int, int, int]


class Unreadable(Exception):
    """Says why a cell gives no image."""


@dataclass(frozen=True)
class Survey:
    """`extremes` has the least and the greatest value of each sort of image that has more than 8 bits."""

    shapes: Counter[Shape]
    extremes: dict[str, tuple[float, float]]

    def __add__(self, other: "Survey") -> "Survey":
        extremes = self.extremes | other.extremes
        for sort in self.extremes.keys() & other.extremes.keys():
            values = (*self.extremes[sort], *other.extremes[sort])
            extremes[sort] = min(values), max(values)
        return Survey(self.shapes + other.shapes, extremes)


@dataclass(frozen=True)
class ImageColumn(Column):
    """`size` is the side that the user asked for, and `white` the brightest value of an array.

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

    def measure(self, cells: pa.Array) -> Survey:
        if is_tensor(cells):
            return Survey(
                Counter({_shape_of(cells.type.shape): len(cells)}), _extremes(tensor_values(cells), "arrays")
            )
        shapes, deep = Counter[Shape](), Survey(Counter(), {})
        for cell in cells.to_pylist():
            with suppress(Unreadable), self.opened(cell) as image:
                if isinstance(cell, list):
                    deep += Survey(Counter(), _extremes(np.asarray(cell), "arrays"))
                elif image.mode.startswith(("I", "F")):
                    deep += Survey(Counter(), _extremes(np.asarray(image), "files"))
                shapes[image.height, image.width, 1 if image.mode in _GREY_MODES else 3] += 1
        return Survey(shapes, deep.extremes)

    def fitted(self, survey: Survey) -> Self:
        total = survey.shapes
        shapes = list(total) or [(1, 1, 1)]
        sizes = {shape[:2] for shape in shapes}
        if self.size:
            height = width = self.size
        elif len(sizes) == 1 and max(shapes[0][:2]) <= LARGEST_OWN_SIZE:
            height, width = shapes[0][:2]
        else:
            sides = np.repeat([min(shape[:2]) for shape in total], list(total.values()))
            height = width = min(int(np.median(sides)), LARGEST_CHOSEN_SIZE)
        ranges = {
            sort: found for sort, ends in sorted(survey.extremes.items()) if (found := _range(sort, *ends))
        }
        return replace(self, shape=[height, width, max(shape[2] for shape in shapes)], ranges=ranges)

    def field(self) -> Field:
        return Field("image", tuple(self.shape), "uint8")

    def encode(self, cells: pa.Array) -> Encoded:
        given: Any = tensor_values(cells) if is_tensor(cells) else cells.to_pylist()
        if is_tensor(cells) and self._fits(given.shape[1:]):
            return Encoded(self._as_bytes(given).reshape(len(cells), *self.shape))
        pixels, rejected = np.zeros((len(cells), *self.shape), np.uint8), {}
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
        white = 1 if from_0_to_1 or values.dtype == bool else self.white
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
        if isinstance(cell, str | bytes):
            return Image.open(
                local_path(cell) if isinstance(cell, str) else io.BytesIO(cell), formats=_FORMATS
            )
        values = self._as_bytes(np.asarray(cell))
        if self.shape and self._fits(values.shape):
            values = values.reshape(self.shape)
        if values.ndim not in (2, 3):
            raise ValueError(f"an array of shape {values.shape} is no image")
        return Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)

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
        return self._resized(image.convert("L" if self.shape[2] == 1 else "RGB"))

    def _shrink_decoding(self, image: Image.Image) -> None:
        """A JPEG decodes many times quicker at a fraction of its size."""
        image.draft(None, (2 * max(self.shape[:2]),) * 2)

    def _resized(self, image: Image.Image) -> Image.Image:
        return image.resize((self.shape[1], self.shape[0]), Image.Resampling.BILINEAR)


def paths_in(cells: pa.Array) -> list[str]:
    """Of the cells that name a file, and do not hold the image themselves."""
    if is_tensor(cells) or is_list(cells.type):
        return []
    return [content for content in map(_content, cells.to_pylist()) if isinstance(content, str)]


def _sort(values: np.ndarray, held_in: str) -> str:
    """Nothing for bytes and truth values, which need no scaling."""
    if values.dtype.kind not in "iuf" or values.dtype == np.uint8:
        return ""
    return f"{'float' if values.dtype.kind == 'f' else 'integer'} {held_in}"


def _extremes(values: np.ndarray, held_in: str) -> dict[str, tuple[float, float]]:
    if not (sort := _sort(values, held_in)) or not (finite := values[np.isfinite(values)]).size:
        return {}
    return {sort: (float(finite.min()), float(finite.max()))}


def _range(sort: str, low: float, high: float) -> list[float] | None:
    """None where the usual range serves: 16 bits for integer files, and 0 to 1 or to 255 for arrays."""
    if low < 0:
        return [low, high if high > low else 0]
    if sort.startswith("integer"):
        white = 2 ** max(8, int(high).bit_length()) - 1
        return None if white == (255 if sort.endswith("arrays") else 65_535) else [0, white]
    if sort.endswith("arrays") and (high <= 1 or 32 <= high <= 255):
        return None
    return [0, 1 if high <= 1 else 255 if 32 <= high <= 255 else high]


def _is_lfs_pointer(content: Any) -> bool:
    if not isinstance(content, str):
        return False
    with open(local_path(content), "rb") as file:
        return file.read(len(LFS_POINTER)) == LFS_POINTER


def _content(cell: Any) -> Any:
    """Hugging Face data sets keep an image as a struct of its bytes and its path."""
    return cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell


def _shape_of(shape: Sequence[int]) -> Shape:
    height, width, channels = (*shape, 1, 1)[:3]
    return height, width, 1 if channels < 3 else 3
