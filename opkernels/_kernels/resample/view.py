"""This module computes where each output pixel lies in the source, and which pixels it reads.

Positions are in fixed point, so that every device finds the same taps and large images lose no
precision. Output `i` of an axis is centred on `origin + (i - begin) * step`, where source pixel `j`
is centred on `j`. The output reads the pixels from `first` to `last` inclusive that are less than
`radius` away. Outputs outside the range [`begin`, `end`) are padding, and get the fill value.

The functions here can be traced (_core/expressions.py), so that a GPU can place its own boxes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opkernels._core.expressions import Number
from opkernels._core.structs import Index

Pair = Sequence[Number]  # y and x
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

    def weight(self, distance: np.ndarray, radius: float) -> np.ndarray:
        """Return the weights of taps within the radius, before they are scaled to a sum of 1."""
        if self.method == "linear":
            return 1 - distance / radius
        if self.method == "area":
            return np.minimum(radius - distance, min(2 * radius - 1, 1))
        a, x = self.sharpness, 2 * distance / radius
        near, far = (a + 2) * x**3 - (a + 3) * x**2 + 1, a * (x**3 - 5 * x**2 + 8 * x - 4)
        return np.where(x < 1, near, far)

    def radius(self, scale: Number) -> Number:
        if self.method == "area":
            return np.maximum(scale, 2**-9) / 2 + 0.5
        widening = np.maximum(scale, 1) if self.antialias and self.method != "nearest" else 1
        return {"nearest": 0.5, "linear": 1, "cubic": 2}[self.method] * widening


class Placement(NamedTuple):
    """A placement says which part of one axis of the source goes to which outputs.

    Integer source coordinates lie on pixel edges. The outputs from `begin` to `end` cover the
    source from `start` on, at `scale` source pixels per output pixel. Only the source from `low` to
    `high` is read. Each field is a float64, or an array of them with one for each image.
    """

    start: Number
    scale: Number
    begin: Number
    end: Number
    low: Number
    high: Number


class Fit(NamedTuple):
    """A fit holds the settings of `preprocess.Param` that place a region in its result."""

    name: str = "stretch"
    crop_fraction: float = 1.0
    crop_rounding: str = "half_even"
    align: str = "center"


STRETCH = Fit()


class Orientation(NamedTuple):
    """An orientation reverses some of the source's axes, and then may swap them."""

    flip_y: bool = False
    flip_x: bool = False
    transposed: bool = False

    @classmethod
    def of(cls, rotate: int, mirror: bool) -> "Orientation":
        """Return a clockwise rotation by `rotate` degrees, which `mirror` then flips sideways."""
        transposed = rotate % 180 == 90
        flip_y, flip_x = rotate in (90, 180), rotate in (180, 270)
        return cls(
            flip_y ^ (mirror and transposed), flip_x ^ (mirror and not transposed), transposed
        )


UPRIGHT = Orientation()


def place(low: Pair, high: Pair, size: tuple[int, int], fit: Fit = STRETCH) -> list[Placement]:
    """Fit regions of the source into outputs of `size`, and return the placements of y and x.

    Every fit but "crop" resizes a region to whole pixels, and then cuts or pads it to `size`.
    """
    extents, found = [b - a for a, b in zip(low, high, strict=True)], []
    targets = [float(math.floor(side / fit.crop_fraction)) for side in size]
    for axis, (extent, outputs) in enumerate(zip(extents, map(float, size), strict=True)):
        if fit.name == "crop":
            scale = np.minimum(extents[0] / size[0], extents[1] / size[1]) * fit.crop_fraction
            start, begin, kept = low[axis] + (extent - scale * outputs) / 2, 0.0, outputs
        else:
            resized = _resized(extents, targets, axis, fit.name)
            scale, kept = extent / resized, np.minimum(resized, outputs)
            cut = (np.floor if fit.crop_rounding == "floor" else np.rint)((resized - kept) / 2)
            start = low[axis] + cut * scale
            begin = np.floor((outputs - kept) / 2) if fit.align == "center" else 0.0
        found.append(Placement(start, scale, begin, begin + kept, low[axis], high[axis]))
    return found


def _resized(extents: Pair, targets: Pair, axis: int, fit: str) -> Number:
    """Return a region's side after its resize. The arithmetic is torchvision's and timm's."""
    extent, target = extents[axis], targets[axis]
    ratios = extents[0] / targets[0], extents[1] / targets[1]
    if fit in ("stretch", "stretch_crop"):
        return target
    if fit in ("letterbox", "letterbox_crop"):
        return np.maximum(np.rint(extent / np.maximum(*ratios)), 1)
    if targets[0] == targets[1]:
        return np.maximum(np.floor(target * extent / np.minimum(*extents)), target)
    # Only timm has a rule for a result that is not square, and it rounds to the nearest pixel.
    return np.rint(extent / np.minimum(*ratios))


def view_of(at: Placement, length: Number, kind: Filter, coordinates: str = "half_pixel") -> View:
    """Return the view of a placement on an axis of `length` pixels."""
    # Outputs whose centres fall outside the frame are padding.
    begin, end = (
        np.minimum(
            np.maximum(at.begin + np.ceil((edge - at.start) / at.scale - 0.5), at.begin), at.end
        )
        for edge in (0, length)
    )
    scale, nearest = at.scale, kind.method == "nearest"
    if coordinates == "align_corners" and kind.method != "area":
        outputs = at.end - at.begin
        scale = (at.high - at.low - 1) / np.maximum(outputs - 1, 1) * (outputs > 1)
    # The step is rounded up, so that a centre on the border of two pixels picks the later pixel.
    step = _whole(np.ceil(scale * (ONE * (1 + 2.0**-50 * nearest))))
    origin = _whole(np.ceil(at.start * ONE)) + _whole(begin - at.begin) * step
    if coordinates == "half_pixel" or kind.method == "area":
        origin = origin + ((step + 1) >> 1) - ONE // 2
    elif coordinates == "asymmetric" and nearest:
        origin = origin - ONE // 2
    radius = _whole(np.rint(kind.radius(at.scale) * (ONE >> DROPPED_BITS))) << DROPPED_BITS
    first = np.minimum(np.maximum(np.floor(at.low), 0), length - 1)
    last = np.minimum(np.maximum(np.ceil(at.high), 1), length) - 1
    return View(origin, step, radius, *map(_whole, (first, last, begin, end)))


def mirrored(view: View, length: Number, outputs: int, kind: Filter) -> View:
    """Return the view that gives the same outputs in reverse, from a source that is reversed."""
    edge = _whole(length) - 1
    last_centre = view.origin + (view.end - 1 - view.begin) * view.step
    # A centre on the border of two pixels must now pick the earlier one.
    origin = edge * ONE - last_centre - int(kind.method == "nearest")
    ends = edge - view.last, edge - view.first, outputs - view.end, outputs - view.begin
    return View(origin, view.step, view.radius, *ends)


def packed(views: Sequence[View]) -> bytes:
    return np.array(views, np.int64).tobytes()


def _whole(x: Number) -> Number:
    return x.astype(np.int64) if hasattr(x, "astype") else int(x)
