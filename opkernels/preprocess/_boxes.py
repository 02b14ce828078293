"""This module fits boxes of a frame into their results, on the host or on the boxes' own device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opkernels._core.dtypes import INT64, DType
from opkernels._core.expressions import Number
from opkernels._core.tensor import Array
from opkernels._kernels.resample import view
from opkernels._kernels.resample.view import Filter, Fit, Orientation, Placement
from opkernels._kernels.tables import Rows

_FAR = 2 * view.LARGEST


class Fitting(NamedTuple):
    """This formula gives a box's views. `size` is the result's, before it is rotated."""

    size: tuple[int, int]
    fit: Fit
    filter: Filter
    orientation: Orientation
    stored_mirrored: bool = False  # whether the kernel is given the frame with its columns reversed

    @property
    def dtype(self) -> DType:
        return INT64

    def place(self, box: Sequence[Number], height: Number, width: Number) -> list[Placement]:
        """Return the placements of y and x, on axes that are flipped as the result's are."""
        low, high = [box[1], box[0]], [box[3], box[2]]
        y, x = (
            (b >= a + 1e-6) & (a >= -_FAR) & (b <= _FAR) for a, b in zip(low, high, strict=True)
        )
        for axis, length in enumerate((height, width)):
            a, b = low[axis], high[axis]
            a, b = (length - b, length - a) if self.orientation[axis] else (a, b)
            # An empty box is placed as one pixel, and then all of its outputs become padding.
            low[axis] = np.where(abs(a) <= 2 * _FAR, a, 0.0)
            high[axis] = np.where(y & x, b, low[axis] + 1)
        found = view.place(low, high, self.size, self.fit)
        return [at._replace(end=np.where(y & x, at.end, at.begin + height * 0)) for at in found]

    def __call__(self, row: Sequence[Number], height: Number, width: Number) -> list[Number]:
        flips, words = self.written[:2], list[Number]()
        axes = zip(self.place(row, height, width), (height, width), self.size, flips, strict=True)
        for at, length, outputs, flipped in axes:
            found = view.view_of(at, length, self.filter)
            words += view.mirrored(found, length, outputs, self.filter) if flipped else found
        return words

    @property
    def written(self) -> Orientation:
        """Return the orientation from the frame as the kernel is given it to the result."""
        return self.orientation._replace(flip_x=self.orientation.flip_x ^ self.stored_mirrored)

    def whole(self, height: int, width: int) -> bytes:
        """Return the packed views of a whole frame."""
        y, x = np.float64(height), np.float64(width)
        return np.array(self([x * 0, y * 0, x, y], y, x), np.int64).tobytes()


def checked(boxes: Array) -> Rows:
    """Check the boxes' shape, and their values unless reading those would wait for a device."""
    rows = Rows.of("boxes", boxes)
    if rows.shape == (0,):
        return Rows(rows.array.reshape(0, 4), (0, 4), None)
    if rows.shape[1:] != (4,):
        raise ValueError(f"boxes must have shape (n, 4), rows of x0, y0, x1, y1; not {rows.shape}")
    if rows.device is None:
        low, high = rows.array[:, :2], rows.array[:, 2:]
        if not (valid := ((high >= low) & (low >= -_FAR) & (high <= _FAR)).all(1)).all():
            i = int(valid.argmin())
            raise ValueError(
                f"boxes must have x0 <= x1 and y0 <= y1, all within ±{_FAR};"
                f" box {i} is {rows.array[i].tolist()}"
            )
    return rows
