"""A column of images, given as paths, encoded bytes or arrays."""

import io
import math
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps

from orchestrator.data.columns.base import Column, Encoded
from orchestrator.data.fields import Field
from orchestrator.data.tables.arrays import is_list, is_tensor, tensor_values

MOST_PIXELS = 150_000_000
LARGEST_OWN_SIZE = 256
LARGEST_CHOSEN_SIZE = 128
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "F")
# Pillow would also open formats that it hands to other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF")

Shape = tuple[int, int, int]


class _Unreadable(Exception):
    pass


@dataclass(frozen=True)
class ImageColumn(Column):
    """`size` is the side that the user asked for, and `white` the brightest value of an array."""

    size: int | None = None
    white: float = 255
    shape: Sequence[int] = ()

    kind = "image"
    measured = True

    def measure(self, cells: pa.Array) -> Counter[Shape]:
        if is_tensor(cells):
            return Counter({_shape_of(cells.type.shape): len(cells)})
        shapes = Counter[Shape]()
        for cell in cells.to_pylist():
            with suppress(_Unreadable), self._opened(cell) as image:
                shapes[image.height, image.width, 1 if image.mode in _GREY_MODES else 3] += 1
        return shapes

    def fitted(self, total: Counter[Shape]) -> Self:
        shapes = list(total) or [(1, 1, 1)]
        sizes = {shape[:2] for shape in shapes}
        if self.size:
            height = width = self.size
        elif len(sizes) == 1 and max(shapes[0][:2]) <= LARGEST_OWN_SIZE:
            height, width = shapes[0][:2]
        else:
            sides = np.repeat([min(shape[:2]) for shape in total], list(total.values()))
            height = width = min(int(np.median(sides)), LARGEST_CHOSEN_SIZE)
        return replace(self, shape=[height, width, max(shape[2] for shape in shapes)])

    def field(self) -> Field:
        return Field("image", tuple(self.shape), "uint8")

    def encode(self, cells: pa.Array) -> Encoded:
        given: Any = tensor_values(cells) if is_tensor(cells) else cells.to_pylist()
        if is_tensor(cells) and self._fits(given.shape[1:]):
            return Encoded(self._as_bytes(given).reshape(len(cells), *self.shape))
        pixels, rejected = np.zeros((len(cells), *self.shape), np.uint8), {}
        for row, cell in enumerate(given):
            try:
                with self._opened(cell) as image:
                    pixels[row] = np.asarray(self._fitted_image(image)).reshape(self.shape)
            except _Unreadable as error:
                rejected[row] = f"the image cannot be read ({error})"
        return Encoded(pixels, rejected)

    def describe(self) -> str:
        height, width, channels = self.shape
        colours = "grey" if channels == 1 else "colour"
        return f"image, {width}x{height} {colours} (data.image_size sets the size)"

    def _fits(self, shape: Sequence[int]) -> bool:
        return list(shape) == [math.prod(self.shape)] or _shape_of(shape) == tuple(self.shape)

    def _as_bytes(self, values: np.ndarray) -> np.ndarray:
        if values.dtype == np.uint8 and self.white == 255:
            return values
        from_0_to_1 = values.dtype.kind == "f" and self.white == 255 and values.max(initial=0) <= 1
        white = 1 if from_0_to_1 or values.dtype == bool else self.white
        return np.nan_to_num(values * (255 / white)).round().clip(0, 255).astype(np.uint8)

    @contextmanager
    def _opened(self, cell: Any) -> Iterator[Image.Image]:
        try:
            with warnings.catch_warnings(action="ignore"), self._open(cell) as image:
                if image.width * image.height > MOST_PIXELS:
                    raise Image.DecompressionBombError
                yield image
        except Image.DecompressionBombError:
            raise _Unreadable(f"it has more pixels than the limit of {MOST_PIXELS:,}") from None
        except Image.UnidentifiedImageError:
            raise _Unreadable(f"it is none of {', '.join(_FORMATS)}") from None
        except (OSError, ValueError, TypeError, SyntaxError, EOFError) as error:
            raise _Unreadable(error) from None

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
        height, width, channels = self.shape
        # A JPEG decodes many times quicker at a fraction of its size.
        image.draft(None, (2 * max(height, width),) * 2)
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        return image.resize((width, height), Image.Resampling.BILINEAR)


def paths_in(cells: pa.Array) -> list[str]:
    """Of the cells that name a file, and do not hold the image themselves."""
    if is_tensor(cells) or is_list(cells.type):
        return []
    return [content for content in map(_content, cells.to_pylist()) if isinstance(content, str)]


def local_path(cell: str) -> str:
    """File names are taken to be UTF-8, whatever the locale says."""
    return os.path.expanduser(os.fsdecode(cell.encode()))


def _content(cell: Any) -> Any:
    """Hugging Face data sets keep an image as a struct of its bytes and its path."""
    return cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell


def _shape_of(shape: Sequence[int]) -> Shape:
    height, width, channels = (*shape, 1, 1)[:3]
    return height, width, 1 if channels < 3 else 3
