"""These routines are the transforms of an exact F(4×4, 3×3), for quantised layers.

Tiling: they take a cache line of channels at a time, which is 32 int16 inputs or 16 int32 sums.

Contract: the points are 0, ±1, ±2 and infinity. The input transform grows a centred byte at most
100 times, and WEIGHT_MATRIX a weight 49 times, so both fit int16. All that follows is modulo 2³²,
and gives 24² times each sum. That determines a sum whose magnitude is below 2²⁵.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu.jit import inline, pointer_to, rowwise
from opkernels._backends.cpu.lanes import instructions
from opkernels._backends.cpu.simd import Vector, constant, load_rows, store_rows
from opkernels._kernels.conv.cpu.abi import LINE
from opkernels.conv_winograd.cpu.abi import StridedView

_NINTH = pow(9, -1, 2**32)
_sixty_fourth = instructions(lambda b, x: b.ashr(x, constant(x, 6)))


def forward(lanes: int) -> Callable[..., None]:
    return _routine(_forward, np.int16, 2 * lanes, 2 * LINE)


def inverse(lanes: int, is_last: bool) -> Callable[..., None]:
    return _routine(_inverse_and_divide if is_last else _inverse, np.int32, lanes, LINE)


@inline
def _forward(d: Any) -> Any:
    even, odd = d[4] - d[2] * 4, d[3] - d[1] * 4
    wide_even, wide_odd = d[4] - d[2], (d[3] - d[1]) * 2
    first, last = (d[0] - d[2]) * 4 + wide_even, d[5] - d[3] - wide_odd * 2
    return first, even + odd, even - odd, wide_even + wide_odd, wide_even - wide_odd, last


@inline
def _inverse(m: Any) -> Any:
    """Apply A, and the powers of two that WEIGHT_MATRIX leaves out."""
    even, odd, wide_even, wide_odd = (m[1] + m[2]) * 4, (m[1] - m[2]) * 4, m[3] + m[4], m[3] - m[4]
    first, last = m[0] * 2 + even + wide_even, odd + (wide_odd + m[5]) * 8
    return first, odd + wide_odd * 2, even + wide_even * 4, last


@rowwise
def _divided(x: Vector) -> Vector:
    return _sixty_fourth(x * _NINTH)


@inline
def _inverse_and_divide(m: Any) -> Any:
    return _divided(_inverse(m))


def _routine(transform: Any, kind: type, lanes: int, line: int) -> Callable[..., None]:
    in_word = line // LINE

    def apply(src: StridedView, dst: StridedView, outer: int, inner: int) -> None:
        for i in range(outer):
            for j in range(inner):
                source = pointer_to(kind, src.data + (i * src.outer + j * src.inner))
                target = pointer_to(kind, dst.data + (i * dst.outer + j * dst.inner))
                for lane in range(0, line, lanes):
                    vectors = load_rows(source + lane, src.step * in_word, 6, lanes)
                    store_rows(target + lane, dst.step * in_word, transform(vectors))

    return apply
