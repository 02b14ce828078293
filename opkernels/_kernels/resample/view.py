"""Where each output pixel lies in the source, and which pixels it reads.

Positions are fixed point, so that every device finds the same taps, and large images lose no
precision. Output `i` of an axis is centred on `origin + (i - begin) * step`, where source pixel `j`
is centred on `j`. It reads the pixels less than `radius` away, of those from `first` to `last`.
Outputs outside `begin` to `end` are filled.
"""

from typing import NamedTuple

import numpy as np

from opkernels._core.structs import Index
from opkernels._core.tensor import Array

METHODS = ("nearest", "linear", "cubic", "area")
COORDINATES = ("half_pixel", "align_corners", "asymmetric")
FRACTION = 40  # bits
ONE = 1 << FRACTION
GRAIN = 18  # bits that are rounded off a centre, so that float32 holds the distance to a tap
LARGEST = 1 << 18  # of a side; up to there, nearest neighbours are those of exact arithmetic


class View(NamedTuple):
    """One axis of one result. A table of views has these fields along its last axis."""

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
        """Whether taps past the edge read the edge. If not, they are left out of the weights."""
        return self.method == "cubic" and not self.antialias

    @property
    def most_taps(self) -> int | None:
        """Along an axis, or None if the filter widens with the scale."""
        if self.antialias and self.method != "nearest":
            return None
        return {"nearest": 1, "linear": 2, "cubic": 4}.get(self.method)

    @property
    def sharpness(self) -> float:
        """The cubic's `a`."""
        return -0.5 if self.antialias else -0.75

    def radius(self, scale: Array) -> Array:
        if self.method == "area":
            return np.maximum(scale, 2**-9) / 2 + 0.5
        widening = np.maximum(scale, 1) if self.antialias and self.method != "nearest" else 1
        return {"nearest": 0.5, "linear": 1, "cubic": 2}[self.method] * widening


class Placement(NamedTuple):
    """In arrays of shape (images, 2), for y and x. Source coordinates count pixels' edges.

    The source from `start` on fills the outputs from `begin` to `end`, `scale` pixels to each.
    Only the source from `low` to `high` is read.
    """

    start: np.ndarray
    scale: np.ndarray
    begin: np.ndarray
    end: np.ndarray
    low: np.ndarray
    high: np.ndarray


def place(
    low: np.ndarray,
    high: np.ndarray,
    size: tuple[int, int],
    fit: str = "stretch",
    crop_fraction: float = 1.0,
) -> Placement:
    """Fit regions of the source into outputs of `size`."""
    extent, outputs = high - low, np.broadcast_to(np.array(size, float), low.shape)
    scale, start, begin = extent / outputs, low, np.zeros_like(low)
    if fit == "crop":
        scale = np.broadcast_to(scale.min(1, keepdims=True) * crop_fraction, low.shape)
        start = low + (extent - scale * outputs) / 2
    elif fit == "letterbox":
        inner = np.maximum(np.rint(extent / scale.max(1, keepdims=True)), 1)
        scale, begin, outputs = extent / inner, (outputs - inner) // 2, inner
    return Placement(start, scale, begin, begin + outputs, low, high)


def views(
    at: Placement, frame: tuple[int, int], kind: Filter, coordinates: str = "half_pixel"
) -> np.ndarray:
    """(images, 2, VIEW_WORDS) of int64."""
    # Outputs whose centres fall outside the frame are filled.
    begin, end = (
        np.clip(at.begin + np.ceil((edge - at.start) / at.scale - 0.5), at.begin, at.end)
        for edge in (0, np.array(frame))
    )
    scale, nearest = at.scale, kind.method == "nearest"
    if coordinates == "align_corners" and kind.method != "area":
        outputs = at.end - at.begin
        scale = (at.high - at.low - 1) / np.maximum(outputs - 1, 1) * (outputs > 1)
    # Rounded up, so that a centre on the border of two pixels takes the later one.
    step = np.ceil(scale * (ONE * (1 + 2.0**-50 * nearest))).astype(np.int64)
    origin = np.ceil(at.start * ONE).astype(np.int64) + (begin - at.begin).astype(np.int64) * step
    if coordinates == "half_pixel" or kind.method == "area":
        origin += (step + 1) // 2 - ONE // 2
    elif coordinates == "asymmetric" and nearest:
        origin -= ONE // 2

    table = np.empty((*step.shape, VIEW_WORDS), np.int64)
    table[..., ORIGIN], table[..., STEP] = origin, step
    table[..., RADIUS] = np.rint(kind.radius(at.scale) * (ONE >> GRAIN)) * (1 << GRAIN)
    table[..., FIRST] = np.clip(np.floor(at.low), 0, np.subtract(frame, 1))
    table[..., LAST] = np.clip(np.ceil(at.high), 1, frame) - 1
    table[..., BEGIN], table[..., END] = begin, end
    return table
