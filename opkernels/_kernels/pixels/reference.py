"""Read frames and convert their colours in naive NumPy, on (N, H, W) arrays."""

import numpy as np

from opkernels._core.expressions import Number
from opkernels._core.tensor import Array
from opkernels._kernels.pixels import pixel
from opkernels._kernels.pixels.conversion import Conversion
from opkernels._kernels.pixels.frame import Frame


def planes(frame: Frame, arrays: Array) -> list[np.ndarray]:
    """Return each plane as (images, rows, samples), which is a view if the array is contiguous."""
    n, layouts = frame.images, frame.format.planes
    shapes = [(n, p.rows(frame.height), p.columns(frame.width) * p.step) for p in layouts]
    if not isinstance(arrays, tuple):
        ends = np.cumsum([rows * samples for _, rows, samples in shapes])
        first, *rest = np.split(arrays.reshape(n, ends[-1]), ends[:-1], axis=1)
        arrays = (first, *(rest[::-1] if frame.format.name == "YV12" else rest))
    return [array.reshape(shape) for array, shape in zip(arrays, shapes, strict=True)]


def samples(frame: Frame, arrays: Array) -> list[np.ndarray]:
    """Return a view of each component, at its own resolution."""
    found = planes(frame, arrays)
    return [found[c.plane][:, :, c.offset :: c.step] for c in frame.format.components]


def colours(c: Conversion, frame: Frame, arrays: Array) -> list[np.ndarray]:
    """Return each channel of the result, for every pixel."""
    found = [plane.astype(pixel.number_of(frame.dtype)) for plane in planes(frame, arrays)]

    def fetch(plane: int, row: Number, start: Number, offset: int) -> np.ndarray:
        return found[plane].take(row.ravel(), 1).take(start.ravel() + offset, 2)

    size = frame.height, frame.width
    with np.errstate(all="ignore"):
        channels = pixel.colour(c, fetch, size, *np.ogrid[: size[0], : size[1]])
    return [np.broadcast_to(channel, (frame.images, *size)) for channel in channels]


def store(values: np.ndarray, dst: np.ndarray) -> None:
    """Round floats to the dtype of `dst`. Integers saturate, and NaN gives 0."""
    if dst.dtype.kind in "iu":
        limits = np.iinfo(dst.dtype)
        values = np.rint(np.clip(np.nan_to_num(values), limits.min, limits.max))
    with np.errstate(over="ignore"):
        dst[...] = values
