"""This module turns a caller's matrices into the table that the warp kernels read.

Coordinates in float32 would be off by up to 1/4000 of a pixel in a 4K frame, which is 16 steps of a
uint16 at a sharp edge. So each entry is split: the high parts give sums that float32 holds exactly,
and the low parts give a small correction.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.dtypes import FLOAT32, DType
from opkernels._core.expressions import FLOAT, Number
from opkernels._core.tensor import Array
from opkernels._kernels.tables import Rows


class Split(NamedTuple):
    """This formula gives the matrix from the result to the source. A singular one gives NaN."""

    inverts: bool

    @property
    def dtype(self) -> DType:
        return FLOAT32

    def __call__(self, row: Sequence[Number], height: Number, width: Number) -> list[Number]:
        entries = [*row, 0.0, 0.0, 1.0][:9]
        m = [entries[:3], entries[3:6], entries[6:]]
        high, low = [], []
        for a, b, c in _inverse(m) if self.inverts else m:
            # A sum with this keeps 23 bits of the row's largest result.
            rounder = (abs(a) * width + abs(b) * height + abs(c)) * 2.0**30
            for entry in (a, b, c):
                high.append((entry + rounder) - rounder)
                low.append(entry - high[-1])
        return [part.astype(FLOAT) for part in (*high, *low)]


def _inverse(m: list[list[Number]]) -> list[list[Number]]:
    def cofactor(i: int, j: int) -> Number:
        return m[i - 2][j - 2] * m[i - 1][j - 1] - m[i - 2][j - 1] * m[i - 1][j - 2]

    a, b, c = (m[0][j] * cofactor(0, j) for j in range(3))
    # Within rounding of zero, the determinant's sign and size are noise.
    singular = abs(a + b + c) <= (abs(a) + abs(b) + abs(c)) * 1e-15
    determinant = np.where(singular, np.nan, a + b + c)
    return [[cofactor(j, i) / determinant for j in range(3)] for i in range(3)]


class Matrices(NamedTuple):
    """These are a call's matrices. `batch` is None for a single one with no batch axis."""

    coordinates: str
    batch: int | None
    table: Array

    @classmethod
    def of(cls, name: str, value: Any, size: tuple[int, int], inverts: bool = True) -> "Matrices":
        rows = Rows.of(name, value)
        shape = (0, 2, 3) if rows.shape == (0,) else rows.shape
        if len(shape) not in (2, 3) or shape[-2:] not in ((2, 3), (3, 3)):
            raise ValueError(
                f"{name} must have shape (2, 3) or (3, 3), or (n, 2, 3) or (n, 3, 3); not {shape}"
            )
        count = shape[0] if len(shape) == 3 else None
        table = rows.tabulated(Split(inverts), 1 if count is None else count, 3 * shape[-2], size)
        return cls("affine" if shape[-2] == 2 else "perspective", count, table)
