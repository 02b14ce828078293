"""This CPU kernel runs layer normalisation and its relatives.

Tiling: a task is a block of rows. A row is vectorised along its length, and is read once from
memory and then again from the cache. A layer norm's first pass estimates the mean. Its second sums
the deviations as well as their squares, which corrects the estimate, so that nothing cancels.

Contract: abi.py defines the arguments. The kernel writes all of `dst`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu import lanes as f
from opkernels._backends.cpu.elements import narrowing, widening
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._backends.cpu.simd import (
    ZERO,
    fma,
    lane_sum,
    load,
    load_part,
    splat,
    store_part,
)
from opkernels._core.dtypes import DType
from opkernels._kernels.norm.cpu.abi import LANES, Buffers, LayerArguments
from opkernels._kernels.prescale import LARGEST, PRESCALE, SMALLEST

SPAN = 32 * LANES  # This many elements are summed in float32, and their sums in float64.
ONE = np.float32(1)


def rows(isa: str, dtype: DType, dst_dtype: DType, kind: str) -> Callable[..., None]:
    storage, widen = dtype.storage, widening(isa, dtype)
    result, narrow = dst_dtype.storage, narrowing(isa, dst_dtype)
    centred, absolute, floored = kind == "layer", kind == "l1", kind in ("l1", "l2")

    @inline
    def sums(row: Any, columns: int, centre: float, prescale: float) -> tuple[float, float]:
        """Return the sum of the deviations from `centre`, and that of their squares or sizes."""
        total, size = 0.0, 0.0
        for start in range(0, columns, SPAN):
            count = min(columns - start, SPAN)
            totals = sizes = splat(ZERO, LANES)
            for i in range((count + LANES - 1) // LANES):
                at, left = row + (start + i * LANES), count - i * LANES
                if left >= LANES:
                    d = widen(load(at, LANES)) - centre
                else:
                    d = f.first_lanes(widen(load_part(at, LANES, left)) - centre, left, ZERO)
                d = d * prescale
                totals = totals + d
                sizes = sizes + f.absolute(d) if absolute else fma(d, d, sizes)
            total, size = total + lane_sum(totals), size + lane_sum(sizes)
        return total, size

    @inline
    def measure(row: Any, a: LayerArguments, mean: float, prescale: float) -> tuple[Any, Any]:
        """Return the mean of the prescaled deviations, and their divisor."""
        weight, epsilon = a.numbers[0], a.numbers[1] * prescale
        total, size = sums(row, a.columns, mean, prescale)
        excess = np.float32(total) * weight if centred else ZERO
        spread = splat(np.float32(size) * weight - excess * excess, 1)
        if floored:
            norm = f.maximum(spread if absolute else f.sqrt(spread), f.like(spread, epsilon))
        else:
            norm = f.sqrt(f.maximum(spread, f.like(spread, 0)) + epsilon * prescale)
        return excess, lane_sum(norm)

    def run_task(io: Buffers, a: LayerArguments, task: int, thread: int) -> None:
        weight, columns = a.numbers[0], a.columns
        for number in range(task * a.block, min((task + 1) * a.block, a.rows)):
            row = pointer_to(storage, io.src) + number * columns
            dst = pointer_to(result, io.dst) + number * columns
            mean = ZERO
            if centred:  # Starting from the first value makes a constant row's mean exact.
                mean = lane_sum(widen(load(row, 1)))
                mean += np.float32(sums(row, columns, mean, ONE)[0]) * weight
            prescale, (excess, norm) = ONE, measure(row, a, mean, ONE)
            if not SMALLEST <= norm < LARGEST:
                prescale = np.float32(PRESCALE if norm < 1 else 1 / PRESCALE)
                excess, norm = measure(row, a, mean, prescale)
            gain = ZERO if floored and norm == 0 else ONE / norm
            for i in range(0, columns, LANES):
                left = columns - i
                y = ((widen(load_part(row + i, LANES, left)) - mean) * prescale - excess) * gain
                scale = load_part(a.vectors + i, LANES, left)
                bias = load_part(a.vectors + (columns + i), LANES, left)
                store_part(dst + i, narrow(fma(y, scale, bias)), left)

    return run_task
