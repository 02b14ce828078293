"""This module holds what a detector found in a picture, and draws it."""

import colorsys
import dataclasses
import functools
from typing import Any

import numpy as np

from opkernels._core.tensor import Array
from opkernels._runtime.arrays import to_host

_GOLDEN_RATIO = 0.618034  # Steps of this share of the hue circle keep the classes' colours apart.


@dataclasses.dataclass(frozen=True, eq=False)
class Detections:
    """These are the objects in one picture, with the likeliest first. `len` counts them.

    boxes: float32 rows of x0, y0, x1, y1, in the picture's pixels and clipped to it.
    scores: float32 probabilities.
    classes: int64 indices.
    labels: the name of each one's class, or None if the classes have no names.

    >>> found = Detections(np.float32([[8, 30, 40, 60]]), np.float32([0.9]), np.int64([0]), ["cat"])
    >>> len(found), found.draw(np.zeros((64, 96, 3), np.uint8)).shape
    (1, (64, 96, 3))
    """

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    labels: list[str | None]

    def __len__(self) -> int:
        return len(self.scores)

    def draw(self, picture: Array) -> np.ndarray:
        """Return a copy of an (H, W, 3) picture of bytes, with the boxes and their captions."""
        from PIL import Image, ImageDraw

        pixels = to_host(picture)
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
            raise ValueError(
                f"picture must be uint8 of shape (H, W, 3), not {pixels.dtype} of {pixels.shape}"
            )
        image = Image.fromarray(pixels)
        pen, width = ImageDraw.Draw(image), max(round(sum(image.size) / 700), 2)
        font = _font(7 * width)
        for i in reversed(range(len(self))):  # The likeliest is drawn on top.
            x0, y0, x1, y1 = np.rint(self.boxes[i]).astype(int).tolist()
            hue = int(self.classes[i]) * _GOLDEN_RATIO % 1
            colour = tuple(round(255 * level) for level in colorsys.hsv_to_rgb(hue, 0.6, 1))
            pen.rectangle((x0, y0, max(x1 - 1, x0), max(y1 - 1, y0)), outline=colour, width=width)
            name = " ".join(str(self.labels[i] or self.classes[i]).split())
            caption = f" {name} {self.scores[i]:.2f} "
            length, height = pen.textlength(caption, font), 9 * width
            x, y = max(min(x0, image.width - length), 0), y0 - height if y0 >= height else y0
            pen.rectangle((x, y, x + length, y + height - 1), fill=colour)
            pen.text((x, y), caption, "black", font)
        return np.array(image)


@functools.lru_cache(8)
def _font(size: int) -> Any:
    from PIL import ImageFont

    return ImageFont.load_default(size)
