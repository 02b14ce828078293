"""A strided problem is a list of copies, each filling a box of a result from source views."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opkernels._core import dtypes, kernel
from opkernels._core.chains import EVERY_FUNCTION, Chain, ElementwiseOp
from opkernels._core.dtypes import (
    ALL_FLOATS,
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT8,
    INT64,
    INTEGERS,
    UINT8,
    UINT64,
    DType,
)
from opkernels._core.quantised import Arithmetic
from opkernels._core.tensor import Shape, TensorSpec, broadcast_shape, dense_strides
from opkernels._core.ufuncs import UFUNCS

MAX_AXES, MAX_SOURCES, MAX_CHAIN_LENGTH = 8, 4, 8  # limits for one copy
DTYPES = (*FLOATS, *INTEGERS, BOOL)  # A kernel knows a dtype by its position here, its code.
FLOAT32_CODE = DTYPES.index(FLOAT32)
BYTE_FUNCTIONS = ("copy", "lookup", "add", "multiply", "quantise", "dequantise")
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
        start, scaled = (map(operator.mul, each, dense) for each in (corner, steps))
        return cls(sum(start), tuple(scaled) or dense, array)

    def along(self, axes: Sequence[int]) -> "StridedView":
        return StridedView(self.start, tuple(map(self.steps.__getitem__, axes)), self.array)

    def spread(self, shape: Shape, pixel_stride: int | None) -> "StridedView":
        """Return this view of a dense array of `shape` for the same array with a pixel stride."""
        if not pixel_stride:
            return self
        run = max(shape[-1], 1)
        steps = (step if step % run else step // run * pixel_stride for step in self.steps)
        start = self.start // run * pixel_stride + self.start % run
        return StridedView(start, tuple(steps), self.array)


class Copy(NamedTuple):
    """A copy fills a box of `sizes` in a result, optionally through a chain of elementwise ops.

    `views` holds the result's view and then the sources'. No axis of the box may span more than one
    axis of the result.
    """

    sizes: Shape
    views: tuple[StridedView, ...]
    chain: Chain = ()

    def along(self, axes: Sequence[int]) -> "Copy":
        sizes = tuple(map(self.sizes.__getitem__, axes))
        return Copy(sizes, tuple([view.along(axes) for view in self.views]), self.chain)

    def with_axis(self, size: int) -> "Copy":
        """Append an axis of `size` elements that is contiguous in every array."""
        views = tuple([StridedView(start, (*steps, 1), i) for start, steps, i in self.views])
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
        steps = self.views[-1].steps
        pure = len(self.views) == 2 and not self.chain
        return steps.index(1) if pure and 1 in steps and steps[-1] > 1 else None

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


def broadcast(shapes: Sequence[Shape], chain: Chain = ()) -> Copy:
    """Return the copy that reads dense arrays of these shapes, broadcast together."""
    shape = broadcast_shape(shapes)
    views = [StridedView.through(shape)]
    for source, own in enumerate(shapes):
        steps = (step * (size > 1) for step, size in zip(dense_strides(own), own, strict=True))
        views.append(StridedView(0, (*[0] * (len(shape) - len(own)), *steps), source))
    return Copy(shape, tuple(views), chain)


class ByteOp(NamedTuple):
    """A byte op is a function of quantised tensors. See `_core/quantised.py`.

    "lookup" treats int8 as its bits. "quantise" and "dequantise" have their scale in `x_factor`.
    """

    function: str
    arithmetic: Arithmetic = Arithmetic()
    table: bytes = b""


@dataclass(frozen=True)
class Problem(kernel.Problem):
    """With a `ufunc`, each copy applies that to its sources' views, in place of a chain.

    The only chain that such a problem may have is a `_fill`, in a copy that has no source. A
    `byte_op` takes the place of a chain likewise.
    """

    operands: tuple[TensorSpec, ...]
    results: tuple[TensorSpec, ...]
    copies: tuple[Copy, ...]
    pixel_stride: int | None = None
    ufunc: str | None = None
    source_strides: tuple[int | None, ...] = ()
    byte_op: ByteOp | None = None

    @property
    def kind(self) -> str:
        return "byte ops" if self.byte_op else "ufuncs" if self.ufunc else "chains"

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
        """Return the narrowest source dtype and the result's, for which a chain is built."""
        src = min((operand.dtype for operand in self.operands), key=lambda dtype: dtype.itemsize)
        return src, self.dst.dtype

    @property
    def domain(self) -> DType:
        """Return the type in which the ufunc computes."""
        given = [spec.dtype for spec in (*self.operands, self.dst)]
        if any(dtype.is_float for dtype in given):
            return FLOAT32
        return UINT64 if UINT64 in given else INT64

    def dtype_codes(self, copy: Copy) -> list[int]:
        """Return the code of each view's dtype."""
        specs = (self.dst, *(self.operands[view.array] for view in copy.views[1:]))
        return [DTYPES.index(spec.dtype) for spec in specs]

    def encoded_ufunc(self, copy: Copy) -> tuple[int, int]:
        """Return the ufunc's number, and the int64 that is its operand if there is no source."""
        fill = int(copy.chain[0].value or 0) if copy.chain else 0
        return list(UFUNCS).index(str(self.ufunc)), (fill + 2**63) % 2**64 - 2**63

    def takes_source_stride(self, source: int) -> bool:
        """Return whether no axis of a copy runs on from one of the source's pixels to the next."""
        if not (run := math.prod(self.operands[source].shape[-1:])):
            return False
        for sizes, (_, *views), _ in self.copies:
            for start, steps, _ in (view for view in views if view.array == source):
                moves = [(n - 1) * step for n, step in zip(sizes, steps, strict=True) if step % run]
                first = start % run + sum(move for move in moves if move < 0)
                if first < 0 or first + sum(map(abs, moves)) >= run:
                    return False
        return True

    def spread(self) -> Iterator[Copy]:
        """Yield the copies that are not empty, with the arrays' pixel strides applied."""
        for sizes, (dst, *sources), chain in self.copies:
            if math.prod(sizes):
                views = [dst.spread(self.dst.shape, self.pixel_stride), *sources]
                for i, view in enumerate(sources if self.source_strides else (), 1):
                    shape, stride = self.operands[view.array].shape, self.source_strides[view.array]
                    views[i] = view.spread(shape, stride)
                yield Copy(sizes, tuple(views), chain)

    def launches(self) -> Iterator[Copy]:
        """Yield one collapsed copy per kernel launch."""
        return (copy.merged() for copy in self.spread())

    def with_readable_source(self, bind: Callable[..., Any]) -> Callable[..., Any]:
        """Return `bind`, with the result standing in for the source if that is empty.

        A `_fill` in a chain loads its source's first element and discards it. An empty array has
        no such element, and its address may be null.
        """
        if any(spec.nbytes for spec in self.operands):
            return bind
        return lambda src, dst, workspace: bind(dst, dst, workspace)


class Strided(kernel.Kernel):
    """This is the base class of the strided kernels, which by default give only floats."""

    family, kind = "strided", "chains"
    dtypes: tuple[DType, ...] = (*FLOATS, UINT8)

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        if FLOAT64 in (spec.dtype for spec in (*problem.sources, problem.dst)):
            return "float64 is for the reference device"
        if problem.kind != self.kind:
            return "chains, ufuncs and byte ops have kernels of their own"
        may_have_many = any(len(copy.sizes) >= MAX_AXES for copy in problem.copies)
        if may_have_many and any(len(copy.sizes) > MAX_AXES for copy in problem.launches()):
            return f"it supports at most {MAX_AXES} axes after contiguous axes are merged"
        return None


class Typed(Strided):
    """This is the base class of the kernels that run ufuncs, and so copy integers and booleans."""

    kind, dtypes = "ufuncs", DTYPES

    @property
    def needs(self) -> dict[str, Any]:
        return {"ufunc": True}


class Bytewise(Strided):
    """This is the base class of the kernels that run byte ops."""

    kind, dtypes = "byte ops", (*FLOATS, UINT8, INT8)

    @property
    def needs(self) -> dict[str, Any]:
        return {"byte_op": True}


def problem(
    sources: Sequence[TensorSpec],
    shapes: Sequence[Shape],
    copies: Sequence[Copy],
    cast: str | None = None,
) -> Problem:
    """Return the problem that fills results of these `shapes`, which may be `cast` to a float."""
    dtype = sources[0].dtype
    result = dtypes.of(cast or dtype)
    computes = any(op.function != "_fill" for copy in copies for op in copy.chain)
    if not (dtype in ALL_FLOATS or (cast and dtype == UINT8) or not (cast or computes)):
        raise TypeError(f"src must have dtype {dtypes.listed(ALL_FLOATS)}, not {dtype}")
    given = {source.dtype for source in sources}
    mixed = given in ({FLOAT32, FLOAT16}, {FLOAT32, BFLOAT16}) and all(c.chain for c in copies)
    operands = tuple(TensorSpec(x.shape, x.dtype if mixed else dtype) for x in sources)
    results = tuple(TensorSpec(shape, result) for shape in shapes)
    if result.is_float:
        return Problem(operands, results, tuple(copies))
    if result in (UINT8, INT8) and not any(copy.chain for copy in copies):
        return Problem(operands, results, tuple(copies), byte_op=ByteOp("copy"))
    parts = (copy._replace(views=copy.views[:1]) if copy.chain else copy for copy in copies)
    return Problem(operands, results, tuple(parts), ufunc="cast")
