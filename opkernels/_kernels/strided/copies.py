"""A strided problem is a list of copies, each filling a box of a result from source views."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opkernels._core import dtypes, kernel
from opkernels._core.chains import EVERY_FUNCTION, Chain, ElementwiseOp
from opkernels._core.dtypes import (
    ALL_FLOATS,
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INDICES,
    UINT8,
    DType,
)
from opkernels._core.tensor import Shape, TensorSpec, dense_strides

MAX_AXES, MAX_SOURCES, MAX_CHAIN_LENGTH = 8, 4, 8  # limits for one copy
DTYPES = (*FLOATS, UINT8, *INDICES)
SOURCE_DTYPES = (*DTYPES, FLOAT64)  # Only the reference device takes float64.


class StridedView(NamedTuple):
    """A strided view is an offset and a stride for each axis, both counted in elements."""

    start: int
    steps: Shape
    array: int = 0  # index of the source or result that is viewed

    @classmethod
    def through(
        cls, shape: Shape, corner: Sequence[int] = (), steps: Sequence[int] = (), array: int = 0
    ) -> "StridedView":
        """Return a view of a dense array that starts at index `corner` and advances by `steps`."""
        dense = dense_strides(shape)
        start = sum(i * step for i, step in zip(corner, dense, strict=False))
        scaled = tuple(i * step for i, step in zip(steps, dense, strict=False))
        return cls(start, scaled or dense, array)

    def along(self, axes: Sequence[int]) -> "StridedView":
        return self._replace(steps=tuple(self.steps[axis] for axis in axes))


class Copy(NamedTuple):
    """A copy fills a box of `sizes` in a result, optionally through a chain of elementwise ops.

    `views` holds the result's view and then the sources'. No axis of the box may span more than one
    axis of the result.
    """

    sizes: Shape
    views: tuple[StridedView, ...]
    chain: Chain = ()

    def along(self, axes: Sequence[int]) -> "Copy":
        sizes = tuple(self.sizes[axis] for axis in axes)
        return Copy(sizes, tuple(view.along(axes) for view in self.views), self.chain)

    def with_axis(self, size: int) -> "Copy":
        """Append an axis of `size` elements that is contiguous in every array."""
        views = tuple(view._replace(steps=(*view.steps, 1)) for view in self.views)
        return Copy((*self.sizes, size), views, self.chain)

    def merged(self) -> "Copy":
        """Collapse to the fewest axes. The last axis, the columns, is contiguous in the result."""
        copy, sizes, axes = self.with_axis(1), [1], [len(self.sizes)]
        for axis in sorted(range(len(self.sizes)), key=self.views[0].steps.__getitem__):
            if (size := self.sizes[axis]) == 1:
                continue
            if sizes == [1] and self.views[0].steps[axis] == 1:
                sizes, axes = [size], [axis]
            elif all(v.steps[axis] == v.steps[axes[-1]] * sizes[-1] for v in copy.views):
                sizes[-1] *= size
            else:
                sizes, axes = [*sizes, size], [*axes, axis]
        return copy.along(axes[::-1])._replace(sizes=tuple(sizes[::-1]))

    @property
    def transposed_axis(self) -> int | None:
        """Return the source's contiguous axis if this copy is a pure transposition, else None."""
        steps = self.views[1].steps
        return steps.index(1) if 1 in steps and steps[-1] > 1 and not self.chain else None

    def encoded_chain(self) -> tuple[list[int], list[int], list[float]]:
        """Return the chain as three lists for a kernel to interpret, with one entry per op.

        They hold the function's number, the index of the view that supplies the second operand (0
        if there is none), and the scalar operand.
        """
        operand_views = iter(range(2, len(self.views)))
        with np.errstate(over="ignore"):
            return (
                [EVERY_FUNCTION.index((ElementwiseOp(op.function),)) for op in self.chain],
                [next(operand_views) if op.takes_source else 0 for op in self.chain],
                [0.0 if op.value is None else float(np.float32(op.value)) for op in self.chain],
            )


@dataclass(frozen=True)
class Problem(kernel.Problem):
    operands: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    copies: tuple[Copy, ...]
    pixel_stride: int | None = None

    @property
    def sources(self) -> tuple[TensorSpec, ...]:
        return self.operands

    @property
    def dst(self) -> TensorSpec:
        return self.results[0]

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.results

    @property
    def copied_dtypes(self) -> tuple[DType, DType]:
        """Return the source and result dtypes. Integers are only copied, as float32 words."""
        src = min((operand.dtype for operand in self.operands), key=lambda dtype: dtype.itemsize)
        return (FLOAT32, FLOAT32) if src in INDICES else (src, self.dst.dtype)

    def wide_views(self, copy: Copy) -> list[bool]:
        """Return, for each view, whether it reads a float32 source among 16-bit ones."""
        mixed = self.copied_dtypes[0].itemsize == 2
        sources = (self.operands[view.array].dtype == FLOAT32 for view in copy.views[1:])
        return [False, *(mixed and is_float32 for is_float32 in sources)]

    def spread(self) -> Iterator[Copy]:
        """Yield the copies that are not empty, with the result's pixel stride applied."""
        run = self.dst.shape[-1] if self.dst.shape else 1
        skipped = (self.pixel_stride or run) - run
        for sizes, (dst, *sources), chain in self.copies:
            if math.prod(sizes):
                start, *steps = (at + at // max(run, 1) * skipped for at in (dst.start, *dst.steps))
                yield Copy(sizes, (StridedView(start, tuple(steps), dst.array), *sources), chain)

    def launches(self) -> Iterator[Copy]:
        """Yield one collapsed copy per kernel launch. An 8-byte element becomes two words."""
        for copy in self.spread():
            if self.dst.dtype.itemsize == 8:
                views = (
                    StridedView(2 * v.start, tuple(2 * s for s in v.steps), v.array)
                    for v in copy.views
                )
                copy = copy._replace(views=tuple(views)).with_axis(2)
            yield copy.merged()


class Strided(kernel.Kernel):
    """This is the base class of the strided kernels."""

    family = "strided"
    dtypes: tuple[DType, ...] = DTYPES

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        if problem.dst.dtype == FLOAT64:
            return "float64 is for the reference device"
        if any(len(copy.sizes) > MAX_AXES for copy in problem.launches()):
            return f"it supports at most {MAX_AXES} axes after contiguous axes are merged"
        return None


def problem(
    sources: Sequence[TensorSpec],
    shapes: Sequence[Shape],
    copies: Sequence[Copy],
    cast: str | None = None,
) -> Problem:
    """Return the problem that fills results of these `shapes`, which may be `cast` to a float."""
    dtype = sources[0].dtype
    only_copied = dtype in INDICES and not cast and not any(copy.chain for copy in copies)
    if not (only_copied or dtype in ALL_FLOATS or (cast and dtype == UINT8)):
        raise TypeError(f"src must have dtype {dtypes.listed(ALL_FLOATS)}, not {dtype}")
    given = {source.dtype for source in sources}
    mixed = given in ({FLOAT32, FLOAT16}, {FLOAT32, BFLOAT16}) and all(c.chain for c in copies)
    operands = tuple(TensorSpec(x.shape, x.dtype if mixed else dtype) for x in sources)
    results = tuple(TensorSpec(shape, dtypes.of(cast or dtype)) for shape in shapes)
    return Problem(operands, results, tuple(copies))
