"""These kernel helpers apply elementary functions, comparisons and selections lane by lane."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from opkernels._backends.cpu import elementary
from opkernels._backends.cpu.jit import inline
from opkernels._backends.cpu.scalar_code import lanewise
from opkernels._backends.cpu.simd import Vector, VectorType, broadcast, lane_mask, pick, splat
from opkernels._core import scalars

exp, log1p, sqrt = map(lanewise, (scalars.exp, scalars.log1p, scalars.sqrt))
maximum, if_less = lanewise(scalars.maximum), lanewise(scalars.if_less)
normal_log, divide = lanewise(elementary.normal_log), lanewise(lambda x, y: x / y)
absolute = lanewise(abs)


def instructions(emit: Callable[..., Any], dtype: Any = None) -> Any:
    """Make a helper from `emit(builder, *vectors)`.

    The result has the lanes of the last vector, and also its dtype unless `dtype` is given.
    """

    @intrinsic
    def helper(_: Any, *vectors: Any) -> Any:
        result = VectorType(dtype or vectors[-1].dtype, vectors[-1].lanes)
        return result(types.StarArgTuple(vectors)), lambda _, builder, __, packed: emit(
            builder, *(builder.extract_value(packed[0], i) for i in range(len(vectors)))
        )

    return helper


def _greatest(b: Any, x: Any) -> Any:
    """Broadcast the maximum of all lanes, found by a tree reduction. NaN propagates."""
    lanes = x.type.count
    while (half := x.type.count // 2) > 0:
        low, high = (pick(b, x, x, range(i, i + half)) for i in (0, half))
        x = b.select(_beats(b, high, low), high, low)
    return pick(b, x, x, [0] * lanes)


def _beats(b: Any, x: Any, y: Any) -> Any:
    """Test whether `x` is greater than `y`, or is NaN where `y` is not."""
    return b.and_(b.fcmp_unordered(">", x, y), b.fcmp_ordered("ord", y, y))


lane_maximum = instructions(_greatest)
# Each of these compares its first two vectors, and picks from the other two.
if_same = instructions(lambda b, i, j, yes, no: b.select(b.icmp_signed("==", i, j), yes, no))
if_beats = instructions(lambda b, x, y, yes, no: b.select(_beats(b, x, y), yes, no))
as_longs = instructions(
    lambda b, i: b.sext(i, ir.VectorType(ir.IntType(64), i.type.count)), types.int64
)


@intrinsic
def first_lanes(_: Any, vector: Any, count: Any, fill: Any) -> Any:
    """Keep the first `count` lanes, and set the others to the scalar `fill`."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        kept = lane_mask(b, args[1], args[0].type)
        return b.select(kept, args[0], broadcast(b, args[2], vector.lanes))

    return vector(vector, types.int64, vector.dtype), emit


@inline
def like(x: Vector, value: float) -> Vector:
    return splat(np.float32(value), x.lanes)
