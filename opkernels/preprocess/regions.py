"""This module crops boxes out of a frame, and maps a result's coordinates back to the frame."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from opkernels._core.cache import BoundedCache
from opkernels._core.device import Device
from opkernels._core.entries import entry
from opkernels._core.kernel import Kernel
from opkernels._core.param import one_of
from opkernels._core.tensor import Array
from opkernels._kernels.resample import view
from opkernels._kernels.resample.problem import Problem
from opkernels._runtime.arrays import to_host
from opkernels._runtime.plan import Plan
from opkernels.preprocess.param import Param


class Mapping(NamedTuple):
    """A mapping takes (x, y) from a result to its frame: `frame = result * scale + offset`.

    Integer coordinates lie on pixel edges, as they do for boxes. `scale` and `offset` have shape
    (2,), or (n, 2) for n boxes.

    >>> Mapping(scale=np.array([2.0, 2.0]), offset=np.array([0.0, -10.0])).to_source([5, 20])
    array([10., 30.])
    """

    scale: np.ndarray
    offset: np.ndarray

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
        array, lead = _numbers("points", points), self.scale.shape[:-1]
        if array.ndim <= len(lead) or array.shape[: len(lead)] != lead:
            wanted = f"({lead[0]}, ..., 2)" if lead else "(..., 2)"
            raise ValueError(f"points must have shape {wanted}, or 4 for boxes; not {array.shape}")
        columns = _coordinate_columns(array.shape, rows)
        shape = (*lead, *[1] * (array.ndim - len(lead) - 1), columns)
        scale, offset = (np.tile(v, columns // 2).reshape(shape) for v in self)
        return np.concatenate([array[..., :columns] * scale + offset, array[..., columns:]], -1)


class PreprocessPlan(Plan):
    """This plan's call also takes `boxes=`. The number of boxes may change from call to call."""

    def __init__(self, problem: Problem, kernel: Kernel, param: Param, device: Device) -> None:
        super().__init__(problem, kernel, param, device)
        self._problem, self._recipe = problem, (kernel, None, device)
        self._fit = param.size, param._fit()
        self._by_count: BoundedCache[Plan] = BoundedCache(256)

    @entry
    def __call__(self, src: Array, *, out: Array = None, boxes: Array = None) -> Array:  # type: ignore[override]
        if boxes is None:
            return self._run(src, out)
        p = self._problem
        if p.source.images != 1:
            raise ValueError(f"boxes need one frame as src, not a batch of {p.source.images}")
        views = view.views(self._place(boxes), (p.source.height, p.source.width), p.filter)
        count = len(views)
        plan = self._by_count.fetch(
            count, lambda: Plan(dataclasses.replace(p, regions=count), *self._recipe)
        )
        return plan._run(src, out, views)

    def mapping(self, boxes: Array = None) -> Mapping:
        """Return the mapping from the result, or from each box's result, back to the frame.

        >>> from opkernels import preprocess
        >>> param = preprocess.Param((640, 640), fit="letterbox")
        >>> preprocess.plan((720, 1280, 3), "uint8", param).mapping()
        Mapping(scale=array([2., 2.]), offset=array([   0., -280.]))
        """
        frame = self._problem.source
        at = self._place([[0, 0, frame.width, frame.height]] if boxes is None else boxes)
        empty = at.begin == at.end  # An empty box maps to its corner.
        scale = np.where(empty, 0, at.scale)[:, ::-1]
        offset = np.where(empty, at.low, at.start - at.begin * at.scale)[:, ::-1]
        return Mapping(scale[0], offset[0]) if boxes is None else Mapping(scale, offset)

    def _place(self, boxes: Array) -> view.Placement:
        array = _numbers("boxes", boxes)
        if array.shape == (0,):
            array = array.reshape(0, 4)
        if array.ndim != 2 or array.shape[1] != 4:
            raise ValueError(
                f"boxes must have shape (n, 4), rows of x0, y0, x1, y1; not {array.shape}"
            )
        low, high = array[:, 1::-1], array[:, :1:-1]
        fit = (high >= low) & (low >= -2 * view.LARGEST) & (high <= 2 * view.LARGEST)
        if not fit.all():
            i = int(fit.all(1).argmin())
            raise ValueError(
                f"boxes must have x0 <= x1 and y0 <= y1, all within ±{2 * view.LARGEST};"
                f" box {i} is {array[i].tolist()}"
            )
        # An empty box is placed as one pixel, and then all of its outputs become padding.
        empty = (high < low + 1e-6).any(1, keepdims=True)
        at = view.place(low, np.where(empty, low + 1, high), *self._fit)
        return at._replace(end=np.where(empty, at.begin, at.end))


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


def _numbers(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value if isinstance(value, list | tuple) else to_host(value), float)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array of numbers, not {value!r:.60}") from None
