"""The problem is a batched matrix product. Kernels see it as sizes and strides, in a `Product`."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from opkernels._core import kernel
from opkernels._core.dtypes import FLOATS, DType
from opkernels._core.errors import UnsupportedError
from opkernels._core.integers import ceil_div
from opkernels._core.structs import PER_CALL, CType, Index, Repeated
from opkernels._core.tensor import Array, Shape, TensorSpec, dense_strides

MAX_BATCH_AXES = 8  # Axes that can be merged count as one.
CHUNK = 256  # Kernels accumulate at most so many products before they add them to a total.


class Matrix(NamedTuple):
    """A matrix lies in memory as lines, which run along the axis with the smaller stride."""

    along_depth: Index  # whether that axis is the depth
    pitch: Index  # elements between lines
    step: Index  # elements between neighbours in a line

    @classmethod
    def of(cls, size: int, stride: int, depth: int, depth_stride: int) -> "Matrix":
        if size == 1 or (depth > 1 and depth_stride < stride):
            return cls(True, stride, depth_stride or 1)
        return cls(False, depth_stride, stride)


class Product(NamedTuple):
    """This describes one product of the batch. Its result is dense, and `rows` by `columns`."""

    rows: Index
    columns: Index
    depth: Index
    a: Matrix
    b: Matrix


class BatchAxis(NamedTuple):
    size: Index
    a: Index  # the stride of `a`, which is 0 if it is broadcast
    b: Index


class Batch(NamedTuple):
    """A batch is the same product at each index of `axes`, of which the innermost comes first."""

    product: Product
    axes: tuple[BatchAxis, ...]
    swapped: bool  # If so, the kernel's `a` is the call's second operand, and its `b` the first.

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(axis.size for axis in self.axes)

    def tiles(self, height: int, width: int) -> int:
        rows, columns = self.product[:2]
        return self.count * ceil_div(rows, height) * ceil_div(columns, width)

    def operands(self, src: Sequence[Array]) -> Sequence[Array]:
        return src[::-1] if self.swapped else src


@dataclass(frozen=True)
class Problem(kernel.Problem):
    """The problem is `scale * (a.transpose(a_axes) @ b.transpose(b_axes))`, rounded to `dtype`."""

    a: TensorSpec
    b: TensorSpec
    a_axes: Shape
    b_axes: Shape
    scale: float
    dtype: DType
    precision: str

    def __post_init__(self) -> None:
        a, b = self._shapes
        if not (a and b):
            raise ValueError(f"a and b must each have an axis, not shapes {a} and {b}")
        if a[-1] != b[-2:][0]:
            raise ValueError(
                f"a {a} has {a[-1]} columns, so b {b} must have as many rows, not {b[-2:][0]}"
            )
        if any(1 != m != n != 1 for m, n in zip(a[-3::-1], b[-3::-1], strict=False)):
            raise ValueError(f"the batch axes of a {a} and b {b} must broadcast together")
        if len(self.batch.axes) > MAX_BATCH_AXES and self.dst.nbytes:
            raise UnsupportedError(
                f"at most {MAX_BATCH_AXES} batch axes may be broadcast or transposed separately"
            )

    @property
    def sources(self) -> tuple[TensorSpec, TensorSpec]:
        return self.a, self.b

    @functools.cached_property
    def dst(self) -> TensorSpec:
        a, b = self._shapes
        sizes = *np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:]
        return TensorSpec(sizes, self.dtype)

    @property
    def _shapes(self) -> tuple[Shape, Shape]:
        return _permuted(self.a.shape, self.a_axes), _permuted(self.b.shape, self.b_axes)

    @functools.cached_property
    def batch(self) -> Batch:
        """Return the problem as the fewest and tallest products."""
        a, b, unit = _axes(self.a.shape, self.a_axes), _axes(self.b.shape, self.b_axes), (1, 0)
        *a_batch, rows, a_depth = [unit, *a]
        *b_batch, b_depth, columns = b if len(b) > 1 else [*b, unit]
        if swapped := columns[0] == 1:  # The result is the same in memory, and one row is faster.
            a_batch, b_batch, rows, columns = b_batch, a_batch, columns, rows
            a_depth, b_depth = b_depth, a_depth
        # The rows count as a batch axis that `b` is broadcast along, so that others merge into it.
        axes = [BatchAxis(*rows, 0)]
        while a_batch or b_batch:
            (m, a_stride), (n, b_stride) = (x.pop() if x else unit for x in (a_batch, b_batch))
            size, inner = m if n == 1 else n, axes[-1]
            if (a_stride, b_stride) == (inner.size * inner.a, inner.size * inner.b):
                axes[-1] = inner._replace(size=inner.size * size)
            elif inner.size == 1 and not b_stride:
                axes[-1] = BatchAxis(size, a_stride, 0)
            elif size != 1:
                axes.append(BatchAxis(size, a_stride, b_stride))
        matrices = Matrix.of(*axes[0][:2], *a_depth), Matrix.of(*columns, *b_depth)
        product = Product(axes[0].size, columns[0], a_depth[0], *matrices)
        return Batch(product, tuple(axes[1:]), swapped)


def _permuted(values: Sequence[Any], axes: Shape) -> tuple[Any, ...]:
    return tuple(values[axis] for axis in axes)


def _axes(shape: Shape, order: Shape) -> tuple[tuple[int, int], ...]:
    """Return the size and the stride of each axis of a transposed array. Size 1 has stride 0."""
    strides = (stride * (n > 1) for n, stride in zip(shape, dense_strides(shape), strict=True))
    return _permuted(list(zip(shape, strides, strict=True)), order)


class Arguments(NamedTuple):
    """The CUDA and OpenCL kernels take these."""

    dst: Annotated[Array, CType.pointer("Dst")]
    a: Annotated[Array, CType.pointer("const Src")]
    b: Annotated[Array, CType.pointer("const Src")]
    product: Product
    batch: Annotated[Sequence[BatchAxis], Repeated(BatchAxis, MAX_BATCH_AXES)]
    batch_axes: int
    scale: float

    @classmethod
    def of(cls, p: Problem) -> "Arguments":
        product, axes, _ = p.batch
        return cls(PER_CALL, PER_CALL, PER_CALL, product, axes, len(axes), p.scale)


class Gemm(kernel.Kernel):
    """This is the base class of the family. `tile` is rows, columns and depth."""

    family = "gemm"
    dtypes: tuple[DType, ...] = FLOATS

    def why_unsupported(self, problem: Any, traits: Any) -> str | None:
        if (reason := super().why_unsupported(problem, traits)) or problem.dtype in self.dtypes:
            return reason
        return f"it gives {' or '.join(self.dtypes)}, not {problem.dtype}"
