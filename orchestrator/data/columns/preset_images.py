"""A column of images for a pretrained encoder: in colour, and resized as its publisher does."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image

from orchestrator.data.columns.images import ImageColumn, Survey
from orchestrator.data.presets.preset import Pixels

# An encoder halves an image five times, so a small one must be enlarged. Beyond this that gains little.
_ENLARGEMENT, _STRIDE = 3, 32


@dataclass(frozen=True)
class PresetImageColumn(ImageColumn):
    """`own_size` is the encoder's. `crop` and `resampling` are those of `Pixels`."""

    own_size: int = 0
    crop: float = 0
    resampling: str = "bilinear"

    @classmethod
    def of(cls, column: ImageColumn, pixels: Pixels) -> Self:
        size = pixels.size if pixels.is_fixed else column.size
        return cls(
            column.name,
            size,
            column.white,
            own_size=pixels.size,
            crop=pixels.crop,
            resampling=pixels.resampling,
        )

    def fitted(self, survey: Survey) -> Self:
        sides = np.repeat([min(shape[:2]) for shape in survey.shapes], list(survey.shapes.values()))
        enlarged = _ENLARGEMENT * int(np.median(sides)) if len(sides) else 0
        side = self.size or min(self.own_size, max(2, -(-enlarged // _STRIDE)) * _STRIDE)
        return replace(super().fitted(survey), shape=[side, side, 3])

    def _shrink_decoding(self, image: Image.Image) -> None:
        """A JPEG that is decoded at a fraction of its size has other pixels than the publisher's."""

    def _resized(self, image: Image.Image) -> Image.Image:
        side, resampling = self.shape[0], Image.Resampling[self.resampling.upper()]
        if not self.crop:
            return image.resize((side, side), resampling)
        short = int(side / self.crop)
        width, height = (int(short * length / min(image.size)) for length in image.size)
        left, top = round((width - side) / 2), round((height - side) / 2)
        if width * height > 100 * side * side:  # a long strip, which would not fit in memory when enlarged
            ratio = min(image.size) / short
            box = left * ratio, top * ratio, (left + side) * ratio, (top + side) * ratio
            inside = (box[0], box[1], min(box[2], image.width), min(box[3], image.height))
            return image.resize((side, side), resampling, inside)
        return image.resize((width, height), resampling).crop((left, top, left + side, top + side))
