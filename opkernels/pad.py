"""Pad an array with a border.

>>> import numpy as np
>>> op(np.float32([1, 2, 3]), Param([(2, 1)], mode="reflect"))
array([3., 2., 1., 2., 3., 2.], dtype=float32)
>>> plan((4, 10), "float32", Param([(0, 0), (1, 2)], mode="edge")).out_shape
(4, 13)
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

from opkernels._core.chains import ElementwiseOp
from opkernels._core.dtypes import BOOL, DType
from opkernels._core.integers import is_sequence, pair
from opkernels._core.param import BaseParam, one_of, real
from opkernels._core.tensor import Shape, TensorSpec
from opkernels._kernels import strided
from opkernels._kernels.strided.copies import Copy, Problem, StridedView
from opkernels._runtime.operator import Operator
from opkernels._runtime.registry import register

__all__ = ["Param", "op", "plan"]


class Param(BaseParam):
    """This immutable Param pads as `np.pad` does.

    widths: (before, after) for each axis. A negative width crops the array before padding.
    mode: "constant", which fills with `value`; "edge", "reflect", "symmetric" or "wrap".

    >>> Param([(0, 0), (1, 2)], mode="edge")
    Param(widths=((0, 0), (1, 2)), mode='edge', value=0.0)
    """

    widths: tuple[tuple[int, int], ...]
    mode: str
    value: float

    def __init__(
        self, widths: Sequence[Sequence[int]], *, mode: str = "constant", value: float = 0
    ) -> None:
        if not is_sequence(widths) or not all(map(is_sequence, widths)):
            raise TypeError(f"widths must hold (before, after) for each axis, not {widths!r:.60}")
        number = real("value", value)
        self._freeze(
            widths=tuple(pair("each item of widths", sides, -math.inf) for sides in widths),
            mode=one_of("mode", mode, ("constant", "edge", "reflect", "symmetric", "wrap")),
            value=int(value) if abs(number) >= 2**53 and isinstance(value, Integral) else number,
        )

    def _resized(self, source: Shape = (), result: Shape = ()) -> "Param":
        if not 0 < len(self.widths) < 4:  # A feature map's padding may be fused into a convolution.
            return self
        sizes = zip(self.widths, source, result, strict=True) if result else ()
        widths = tuple((before, new - old - before) for (before, _), old, new in sizes)
        return self._replace(widths=widths or [before for before, _ in self.widths])

    def _keeps_images_apart(self, rank: int) -> bool:
        return not any(self.widths[0])

    def _problem(self, src: TensorSpec) -> Problem:
        shape = src.shape
        if len(shape) != len(self.widths):
            raise ValueError(f"src must have {len(self.widths)} axes, as widths has, not {shape}")
        if (
            src.dtype.kind in "biu"
            and self.mode == "constant"
            and not _holds(src.dtype, self.value)
        ):
            raise ValueError(f"value must be one that {src.dtype} can hold, not {self.value}")
        axes = list(zip(shape, self.widths, strict=True))
        padded = tuple(size + sum(sides) for size, sides in axes)
        kept = (size + min(before, 0) + min(after, 0) for size, (before, after) in axes)
        needs_source = all(padded) and self.mode != "constant"
        if min(padded, default=0) < 0 or (needs_source and min(kept, default=1) < 1):
            raise ValueError(f"widths {self.widths} leave nothing of src, of shape {shape}, to pad")
        parts = []
        if all(padded):
            for runs in itertools.product(*(self._runs(size, *sides) for size, sides in axes)):
                places, sizes, starts, steps = zip(*runs, strict=True) if runs else [()] * 4
                dst = StridedView.through(padded, places)
                if None in starts:
                    fill = (ElementwiseOp("_fill", self.value),)
                    parts.append(Copy(sizes, (dst, StridedView(0, (0,) * len(shape))), fill))
                else:
                    parts.append(Copy(sizes, (dst, StridedView.through(shape, starts, steps))))
        return strided.problem([src], [padded], parts)

    def _runs(self, size: int, before: int, after: int) -> Iterator[tuple[Any, ...]]:
        """Split a padded axis into runs that each read the source with a constant step.

        Yield each run's start in the result, its length, and its start and step in the source. The
        start in the source is None for a run that is filled with `value`.
        """
        first, total, at = max(-before, 0), before + size + after, 0
        kept = size - first + min(after, 0)
        while at < total:
            i = at - max(before, 0)  # the position relative to the first value that is kept
            if 0 <= i < kept:
                length, start, step = kept - i, i, 1
            elif self.mode in ("constant", "edge") or kept == 1:
                length, start, step = -i if i < 0 else total, 0 if i < 0 else kept - 1, 0
            else:
                length, start, step = self._period(i, kept)
            length, filled = min(length, total - at), self.mode == "constant" and not step
            yield at, length, None if filled else first + start, step
            at += length

    def _period(self, i: int, size: int) -> tuple[int, int, int]:
        """Return the length, start and step of the run at position `i` of an endless border."""
        period = {"wrap": size, "reflect": 2 * size - 2, "symmetric": 2 * size}[self.mode]
        if (phase := i % period) < size:
            return size - phase, phase, 1
        return period - phase, period - phase - (self.mode == "symmetric"), -1


def _holds(dtype: DType, value: float) -> bool:
    low, high = (0, 1) if dtype == BOOL else (dtype.limits.min, dtype.limits.max)
    return low <= value <= high and value % 1 == 0


def _layout(param: Param, order: Shape) -> tuple[Param, Shape]:
    return param._replace(widths=tuple(param.widths[axis] for axis in order)), order


_OPERATOR = register(
    Operator(__name__, Param, strided.KERNELS, inputs=strided.ONE_SOURCE, layout=_layout)
)
op, plan = _OPERATOR.entry_points()
