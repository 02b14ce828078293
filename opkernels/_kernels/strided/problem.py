"""Moves: boxes of the result, each filled from strided views of the sources."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opkernels._core import kernel
from opkernels._core.device import Shape, TensorSpec, steps_of
from opkernels._core.param import one_of
from opkernels._runtime.interop import numpy_dtype

BINARY = ("add", "subtract", "multiply", "divide", "maximum", "minimum", "prelu", "fill")
UNARY = ("sigmoid", "tanh", "silu", "hard_swish", "exp", "sqrt", "abs", "reciprocal", "log")
FUNCTIONS = BINARY + UNARY  # kernels know them by their place here
MOST_AXES, MOST_SOURCES, MAX_CHAIN_LENGTH = 8, 4, 8  # of one move
FLOATS, INTEGERS = ("float32", "float16"), ("int32", "int64")
DTYPES = (*FLOATS, "uint8", *INTEGERS)


class ElementwiseOp(NamedTuple):
    """One function of a chain. A binary one with no `value` takes the move's next source."""

    function: str
    value: float | None = None

    @property
    def takes_source(self) -> bool:
        return self.function in BINARY and self.value is None


class StridedView(NamedTuple):
    """A strided view, in elements."""

    start: int
    steps: Shape
    source: int = 0  # which, unless it is of the result

    @classmethod
    def through(
        cls, shape: Shape, corner: Sequence[int] = (), steps: Sequence[int] = (), source: int = 0
    ) -> "StridedView":
        """A dense array, from the index `corner` on, `steps` at a time."""
        dense = steps_of(shape)
        start = sum(i * step for i, step in zip(corner, dense, strict=False))
        scaled = tuple(i * step for i, step in zip(steps, dense, strict=False))
        return cls(start, scaled or dense, source)

    def along(self, axes: Sequence[int]) -> "StridedView":
        return self._replace(steps=tuple(self.steps[axis] for axis in axes))


class Copy(NamedTuple):
    """`views` are the result's and then the sources'. Each axis lies within one of the result's."""

    sizes: Shape
    views: tuple[StridedView, ...]
    chain: tuple[ElementwiseOp, ...] = ()

    def along(self, axes: Sequence[int]) -> "Copy":
        sizes = tuple(self.sizes[axis] for axis in axes)
        return Copy(sizes, tuple(walk.along(axes) for walk in self.views), self.chain)

    def with_axis(self, size: int) -> "Copy":
        """A further last one, that is contiguous in every array."""
        views = tuple(walk._replace(steps=(*walk.steps, 1)) for walk in self.views)
        return Copy((*self.sizes, size), views, self.chain)

    def merged(self) -> "Copy":
        """In the fewest axes, of which the last, the columns, is contiguous in the result."""
        move, sizes, axes = self.with_axis(1), [1], [len(self.sizes)]
        for axis in sorted(range(len(self.sizes)), key=self.views[0].steps.__getitem__):
            if (size := self.sizes[axis]) == 1:
                continue
            if sizes == [1] and self.views[0].steps[axis] == 1:
                sizes, axes = [size], [axis]
            elif all(w.steps[axis] == w.steps[axes[-1]] * sizes[-1] for w in move.views):
                sizes[-1] *= size
            else:
                sizes, axes = [*sizes, size], [*axes, axis]
        return move.along(axes[::-1])._replace(sizes=tuple(sizes[::-1]))

    @property
    def crossing(self) -> int | None:
        """If this is a transposition, the axis that is contiguous in the source."""
        steps = self.views[1].steps
        return steps.index(1) if 1 in steps and steps[-1] > 1 and not self.chain else None

    def links(self) -> tuple[list[int], list[int], list[float]]:
        """As kernels have them: the functions, the views that they take or 0, and the values."""
        taken = iter(range(2, len(self.views)))
        return (
            [FUNCTIONS.index(link.function) for link in self.chain],
            [next(taken) if link.takes_source else 0 for link in self.chain],
            [0.0 if link.value is None else link.value for link in self.chain],
        )


@dataclass(frozen=True)
class Problem(kernel.Problem):
    operands: tuple[TensorSpec, ...]
    result: TensorSpec
    moves: tuple[Copy, ...]
    gap: int = 0

    @property
    def sources(self) -> tuple[TensorSpec, ...]:
        return self.operands

    @property
    def dst(self) -> TensorSpec:
        return self.result

    @property
    def moved_dtypes(self) -> tuple[str, str]:
        """Of the sources and the result. Integers are only ever copied, as words of float32."""
        names = self.operands[0].dtype.name, self.result.dtype.name
        return ("float32", "float32") if names[0] in INTEGERS else names

    def spread(self) -> Iterator[Copy]:
        """The moves that are not empty, with the result's gaps."""
        run = self.result.shape[-1] if self.result.shape else 1
        for sizes, (dst, *sources), chain in self.moves:
            if math.prod(sizes):
                start, *steps = (at + at // run * self.gap for at in (dst.start, *dst.steps))
                yield Copy(sizes, (StridedView(start, tuple(steps)), *sources), chain)

    def launches(self) -> Iterator[Copy]:
        """Those moves as kernels take them."""
        for move in self.spread():
            if self.result.dtype.itemsize == 8:
                views = (
                    StridedView(2 * w.start, tuple(2 * s for s in w.steps), w.source)
                    for w in move.views
                )
                move = move._replace(views=tuple(views)).with_axis(2)
            yield move.merged()


class Strided(kernel.Kernel):
    """The base of the family's kernels."""

    family = "strided"
    dtypes: tuple[str, ...] = DTYPES

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        if problem.result.dtype == np.float64:
            return "float64 is for the reference device"
        if any(len(move.sizes) > MOST_AXES for move in problem.launches()):
            return f"it takes up to {MOST_AXES} axes that cannot be merged"
        return None


def checked_dtype(dtype: Any) -> str | None:
    """That a Param names for its result."""
    name = None if dtype is None else numpy_dtype(dtype).name
    return one_of("dtype", name, (None, *FLOATS, "float64"))


def problem(
    shapes: Sequence[Shape], dtype: np.dtype, shape: Shape, moves: Sequence[Copy],
    cast: str | None = None,
) -> Problem:  # fmt: skip
    """Of sources of `shapes` and `dtype`, and a result of `shape` that may be `cast`."""
    copied = dtype.name in INTEGERS and not cast and not any(move.chain for move in moves)
    if not (copied or dtype.name in (*FLOATS, "float64") or (cast and dtype == np.uint8)):
        raise TypeError(f"src must have dtype float32 or float16, not {dtype}")
    result = TensorSpec(shape, np.dtype(cast or dtype))
    return Problem(tuple(TensorSpec(s, dtype) for s in shapes), result, tuple(moves))
