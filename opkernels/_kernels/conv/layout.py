"""A layout declares, as data, how a kernel wants a matrix of weights packed.

NumPy packs a Param's weights from it. Live weights are packed from the same tables by a kernel (see
live.py), and get the same bits.
"""

from typing import Any, NamedTuple

import numpy as np

from opkernels._backends.host import aligned_empty
from opkernels._core.dtypes import FLOAT32
from opkernels._core.tensor import Shape

PADDING = -1  # In a table, this stands for a row or a column of zeros.
CACHED = 1 << 17  # The host packs about this many weights at a time, which stay in its cache.


class Layout(NamedTuple):
    """A layout's tables list a matrix's rows (output channels) and columns (the depth) in order.

    `rows` is (panels, A, B) and `depth` is (steps, C, D). The packed array is (panels, steps,
    parts, A, C, B, D), so a step of a panel is made of blocks of B rows by D columns. Only matrix
    units and dot products have an A, a C or a D above 1.

    With Winograd's `transforms`, for y and x, C counts the taps, and the packed array is (panels,
    points, steps, B).
    """

    rows: np.ndarray
    depth: np.ndarray
    dtype: Any = FLOAT32
    tf32_parts: int = 0  # 1 rounds the weights to TF32, and 2 adds the low parts for 3xTF32
    transforms: tuple[np.ndarray, ...] = ()

    @classmethod
    def of_panels(cls, rows: np.ndarray, depth: np.ndarray, dtype: Any = FLOAT32) -> "Layout":
        """Return the layout (panels, depth, width), for `rows` of shape (panels, width)."""
        return cls(rows[:, None], depth.reshape(-1, 1, 1), dtype)

    @property
    def shape(self) -> Shape:
        (panels, a, b), (steps, c, d) = self.rows.shape, self.depth.shape
        if self.transforms:
            return panels, len(self.transforms[0]) * len(self.transforms[1]), steps, b
        return panels, steps, max(self.tf32_parts, 1), a, c, b, d

    def pack(self, matrix: np.ndarray) -> np.ndarray:
        packed = aligned_empty(self.shape, self.dtype)
        if self.transforms:
            plain, (y, x) = self._replace(transforms=()).pack(matrix), self.transforms
            with np.errstate(all="ignore"):
                for panel, taps in zip(packed, plain, strict=True):
                    taps = taps.reshape(len(taps), y.shape[1], x.shape[1], -1).transpose(1, 2, 0, 3)
                    points = transformed(taps.reshape(*taps.shape[:2], -1), y, x)
                    panel[...] = points.reshape(panel.shape)
            return packed
        _, steps, _, a, c, b, d = packed.shape
        run, count = f"V{d * packed.itemsize}", max(CACHED // packed[0].size, 1)
        for first in range(0, len(packed), count):
            rows = self.rows[first : first + count].ravel()
            start = rows.min(where=rows != PADDING, initial=len(matrix) - 1)
            block = matrix[start : max(rows.max(), start) + 1].astype(self.dtype, copy=False)
            block = _taken(_taken(block, rows - start, 0), self.depth.ravel(), 1)
            for i, part in enumerate(_tf32_parts(block, self.tf32_parts)):
                target = packed[first : first + count, :, i]
                if d > 1:  # NumPy moves a run far faster as one element.
                    target, part = target.view(run), np.ascontiguousarray(part).view(run)
                target[...] = part.reshape(-1, a, b, steps, c, 1).transpose(0, 3, 1, 4, 2, 5)
        return packed


@np.errstate(all="ignore")
def transformed(taps: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Transform weights of shape (rows, columns, filters) to (points, filters), in float64."""
    down = np.einsum("ir,rsc->isc", y, taps.astype(np.float64))
    return np.einsum("js,isc->ijc", x, down).reshape(len(y) * len(x), -1)


def padded(table: np.ndarray, multiple: int, axis: int = -1) -> np.ndarray:
    """Return a table with one axis padded to a multiple of `multiple`."""
    spare = [(0, 0)] * table.ndim
    spare[axis] = 0, -table.shape[axis] % multiple
    return np.pad(table, spare, constant_values=PADDING) if spare[axis][1] else table


def _taken(block: np.ndarray, table: np.ndarray, axis: int) -> np.ndarray:
    """Select rows or columns. A negative entry gives zeros."""
    if np.array_equal(table, np.arange(block.shape[axis])):
        return block
    taken = block.take(table, axis, mode="clip")
    taken.swapaxes(0, axis)[table < 0] = 0
    return taken


def _tf32_parts(values: np.ndarray, count: int) -> list[np.ndarray]:
    high = _to_tf32(values) if count else values
    if count < 2:
        return [high]
    return [high, _to_tf32(np.subtract(values, high, np.zeros_like(high), where=np.isfinite(high)))]


def _to_tf32(values: np.ndarray) -> np.ndarray:
    """Round to TF32, or truncate where rounding would overflow."""
    bits, kept = values.view(np.uint32), np.uint32(0xFFFFE000)
    with np.errstate(invalid="ignore"):
        rounded = np.where(np.abs(values) < 3.4e38, bits + np.uint32(0x1000), bits) & kept
    return np.where(np.isnan(values), np.float32("nan"), rounded.view(np.float32))
