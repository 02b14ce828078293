"""This module computes where each output pixel lies in the source, and which pixels it reads.

Positions are in fixed point, so that every device finds the same taps and large images lose no
precision. Output `i` of an axis is centred on `origin + (i - begin) * step`, where source pixel `j`
is centred on `j`. The output reads the pixels from `first` to `last` inclusive that are less than
`radius` away. Outputs outside the range [`begin`, `end`) are padding, and get the fill value.
"""

from typing import NamedTuple

import numpy as np

from opkernels._core.structs import Index
from opkernels._core.tensor import Array

METHODS = ("nearest", "linear", "cubic", "area")
COORDINATES = ("half_pixel", "align_corners", "asymmetric")
CROPS = ("crop", "resize_crop", "stretch_crop", "letterbox_crop")  # the fits that take a fraction
FITS = ("stretch", "letterbox", *CROPS)
FRACTION = 40  # the fractional bits of a position
ONE = 1 << FRACTION
DROPPED_BITS = 18  # low bits rounded off a centre, so that float32 can hold the distance to a tap
LARGEST = 1 << 18  # pixels per side; up to this size, nearest neighbours match exact arithmetic


class View(NamedTuple):
    """A view maps one axis of one result to the source.

    A table of views has these fields along its last axis."""

    origin: Index
    step: Index
    radius: Index
    first: Index
    last: Index
    begin: Index
    end: Index


VIEW_WORDS = len(View._fields)
ORIGIN, STEP, RADIUS, FIRST, LAST, BEGIN, END = map(
    View._fields.index, ("origin", "step", "radius", "first", "last", "begin", "end")
)


class Filter(NamedTuple):
    method: str
    antialias: bool

    @property
    def replicates(self) -> bool:
        """Return whether taps past the edge replicate it. If not, those taps are dropped."""
        return self.method == "cubic" and not self.antialias

    @property
    def most_taps(self) -> int | None:
        """Return the most taps along an axis, or None if the filter widens with the scale."""
        if self.antialias and self.method != "nearest":
            return None
        return {"nearest": 1, "linear": 2, "cubic": 4}.get(self.method)

    @property
    def sharpness(self) -> float:
        """Return the coefficient `a` of the Keys cubic filter."""
        return -0.5 if self.antialias else -0.75

    def radius(self, scale: Array) -> Array:
        if self.method == "area":
            return np.maximum(scale, 2**-9) / 2 + 0.5
        widening = np.maximum(scale, 1) if self.antialias and self.method != "nearest" else 1
        return {"nearest": 0.5, "linear": 1, "cubic": 2}[self.method] * widening


class Placement(NamedTuple):
    """A placement says which part of the source goes to which part of each output.

    Every field has shape (images, 2), for y and x. Integer source coordinates lie on pixel edges.
    The outputs from `begin` to `end` cover the source from `start` on, at `scale` source pixels per
    output pixel. Only the source from `low` to `high` is read.
    """

    start: np.ndarray
    scale: np.ndarray
    begin: np.ndarray
    end: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Fit(NamedTuple):
    """A fit holds the settings of `preprocess.Param` that place a region in its result."""

    name: str = "stretch"
    crop_fraction: float = 1.0
    crop_rounding: str = "half_even"
    align: str = "center"


STRETCH = Fit()


def place(
    low: np.ndarray, high: np.ndarray, size: tuple[int, int], fit: Fit = STRETCH
) -> Placement:
    """Fit regions of the source into outputs of `size`.

    Every fit but "crop" resizes a region to whole pixels, and then cuts or pads it to `size`.
    """
    extent, outputs = high - low, np.broadcast_to(np.array(size, float), low.shape)
    if fit.name == "crop":
        scale = (extent / outputs).min(1, keepdims=True) * fit.crop_fraction
        start, scale = low + (extent - scale * outputs) / 2, np.broadcast_to(scale, low.shape)
        return Placement(start, scale, np.zeros_like(low), outputs, low, high)
    resized = _resized(extent, np.floor(outputs / fit.crop_fraction), fit.name)
    scale, kept = extent / resized, np.minimum(resized, outputs)
    cut = (np.floor if fit.crop_rounding == "floor" else np.rint)((resized - kept) / 2)
    begin = (outputs - kept) // 2 * (fit.align == "center")
    return Placement(low + cut * scale, scale, begin, begin + kept, low, high)


def _resized(extent: np.ndarray, target: np.ndarray, fit: str) -> np.ndarray:
    """Return each region's size after its resize. The arithmetic is torchvision's and timm's."""
    if fit in ("stretch", "stretch_crop"):
        return target
    if fit in ("letterbox", "letterbox_crop"):
        return np.maximum(np.rint(extent / (extent / target).max(1, keepdims=True)), 1)
    if (target[:, 0] == target[:, 1]).all():
        return np.maximum(np.floor(target * extent / extent.min(1, keepdims=True)), target)
    # Only timm has a rule for a result that is not square, and it rounds to the nearest pixel.
    return np.rint(extent / (extent / target).min(1, keepdims=True))


def views(
    at: Placement, frame: tuple[int, int], kind: Filter, coordinates: str = "half_pixel"
) -> np.ndarray:
    """Return a placement's table of views, as int64 of shape (images, 2, VIEW_WORDS)."""
    # Outputs whose centres fall outside the frame are padding.
    begin, end = (
        np.clip(at.begin + np.ceil((edge - at.start) / at.scale - 0.5), at.begin, at.end)
        for edge in (0, np.array(frame))
    )
    scale, nearest = at.scale, kind.method == "nearest"
    if coordinates == "align_corners" and kind.method != "area":
        outputs = at.end - at.begin
        scale = (at.high - at.low - 1) / np.maximum(outputs - 1, 1) * (outputs > 1)
    # The step is rounded up, so that a centre on the border of two pixels picks the later pixel.
    step = np.ceil(scale * (ONE * (1 + 2.0**-50 * nearest))).astype(np.int64)
    origin = np.ceil(at.start * ONE).astype(np.int64) + (begin - at.begin).astype(np.int64) * step
    if coordinates == "half_pixel" or kind.method == "area":
        origin += (step + 1) // 2 - ONE // 2
    elif coordinates == "asymmetric" and nearest:
        origin -= ONE // 2

    table = np.empty((*step.shape, VIEW_WORDS), np.int64)
    table[..., ORIGIN], table[..., STEP] = origin, step
    table[..., RADIUS] = np.rint(kind.radius(at.scale) * (ONE >> DROPPED_BITS)) * (
        1 << DROPPED_BITS
    )
    table[..., FIRST] = np.clip(np.floor(at.low), 0, np.subtract(frame, 1))
    table[..., LAST] = np.clip(np.ceil(at.high), 1, frame) - 1
    table[..., BEGIN], table[..., END] = begin, end
    return table
