"""This module maps a result's coordinates back to the frame."""

from typing import NamedTuple

import numpy as np

from opkernels._core.param import one_of
from opkernels._core.tensor import Array
from opkernels._kernels.tables import on_host


class Mapping(NamedTuple):
    """A mapping takes (x, y) from a result to its frame: `frame = result * scale + offset`.

    Integer coordinates lie on pixel edges, as they do for boxes. `scale` and `offset` have shape
    (2,), or (n, 2) for n boxes. A flipped axis has a negative scale. If `transposed`, the result's
    x and y change places first.

    >>> Mapping(scale=np.array([2.0, 2.0]), offset=np.array([0.0, -10.0])).to_source([5, 20])
    array([10., 30.])
    """

    scale: np.ndarray
    offset: np.ndarray

    @property
    def transposed(self) -> bool:
        return False

    def to_source(self, points: Array, *, rows: str | None = None) -> np.ndarray:
        """Map points (..., 2) or boxes (..., 4) of the result to the frame's coordinates.

        Longer rows need `rows`. With "boxes", the columns past the fourth, such as a score and a
        class, are left alone. With "points", every pair of columns is an x and a y.

        With n boxes, the first axis of `points` selects the result that a point belongs to.

        >>> Mapping(np.array([2.0, 2.0]), np.array([0.0, -10.0])).to_source([[0, 5, 8, 9]])
        array([[ 0.,  0., 16.,  8.]])
        >>> Mapping(np.array([2.0, 2.0]), np.zeros(2)).to_source([1, 2, 3, 4, 0.5], rows="boxes")
        array([2. , 4. , 6. , 8. , 0.5])
        """
        array, lead = on_host("points", points), self.scale.shape[:-1]
        if array.ndim <= len(lead) or array.shape[: len(lead)] != lead:
            wanted = f"({lead[0]}, ..., 2)" if lead else "(..., 2)"
            raise ValueError(f"points must have shape {wanted}, or 4 for boxes; not {array.shape}")
        columns = _coordinate_columns(array.shape, rows)
        shape = (*lead, *[1] * (array.ndim - len(lead)), 2)
        scale, offset = (each.reshape(shape) for each in self)
        pairs = array[..., :columns].reshape(*array.shape[:-1], columns // 2, 2)
        mapped = pairs[..., :: -1 if self.transposed else 1] * scale + offset
        if columns == 4 and rows != "points":  # A box keeps its least corner first.
            mapped = np.where(scale < 0, mapped[..., ::-1, :], mapped)
        return np.concatenate(
            [mapped.reshape(*array.shape[:-1], columns), array[..., columns:]], -1
        )


class TransposedMapping(Mapping):
    """This is the mapping from a result that is rotated by 90 or 270 degrees."""

    __slots__ = ()

    @property
    def transposed(self) -> bool:
        return True


def _coordinate_columns(shape: tuple[int, ...], rows: str | None) -> int:
    """Return how many of the leading columns are coordinates."""
    columns = shape[-1]
    if rows is None:
        if columns not in (0, 2, 4):
            raise ValueError(
                f"points must have shape (..., 2), or 4 for boxes; not {shape}. For longer rows,"
                ' give rows="boxes" to map the first four columns, or rows="points" to map them all'
            )
    elif one_of("rows", rows, ("boxes", "points")) == "boxes":
        if 0 < columns < 4:
            raise ValueError(f"boxes must have at least 4 columns, not shape {shape}")
        return min(columns, 4)
    elif columns % 2:
        raise ValueError(f"points must have an even number of columns, not shape {shape}")
    return columns
