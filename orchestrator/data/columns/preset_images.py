"""A column of images for a pretrained encoder: in colour, and resized as its publisher does."""

import math
from dataclasses import dataclass, replace
from typing import Self

from PIL import Image

from orchestrator.data.columns.images import ImageColumn, ImageSurvey
from orchestrator.data.presets.preset import Pixels

# An encoder halves an image five times, so a small one must be enlarged. Beyond this that gains little.
_ENLARGEMENT = 3
_STRIDE = 32


@dataclass(frozen=True)
class PresetImageColumn(ImageColumn):
    """A column of images for an encoder.

    `own_size` is the encoder's. `crop` and `resampling` are those of `Pixels`.
    """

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

    def fitted(self, survey: ImageSurvey) -> Self:
        strides = math.ceil(_ENLARGEMENT * survey.median_side / _STRIDE)
        side = self.size or min(self.own_size, max(2, strides) * _STRIDE)
        return replace(super().fitted(survey), shape=[side, side, 3])

    def _shrink_decoding(self, image: Image.Image) -> None:
        """Do nothing: a JPEG that is decoded smaller has other pixels than the publisher's."""

    def _resized(self, image: Image.Image) -> Image.Image:
        side = self.shape[0]
        resampling = Image.Resampling[self.resampling.upper()]
        if not self.crop:
            return image.resize((side, side), resampling)
        short = int(side / self.crop)
        width, height = (int(short * length / min(image.size)) for length in image.size)
        left = round((width - side) / 2)
        top = round((height - side) / 2)
        if width * height > 100 * side * side:  # a long strip, which would not fit in memory when enlarged
            ratio = min(image.size) / short
            right = min((left + side) * ratio, image.width)
            bottom = min((top + side) * ratio, image.height)
            return image.resize((side, side), resampling, (left * ratio, top * ratio, right, bottom))
        return image.resize((width, height), resampling).crop((left, top, left + side, top + side))
