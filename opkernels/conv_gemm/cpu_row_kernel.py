"""One row times a matrix on the CPU.

Tiling: a task is a panel of outputs. It lists the inputs that are not zero, and adds their rows of
weights to sums in L1, ROWS at a time, while it fetches the next ROWS.

Contract: arguments as in cpu_abi.py. Reads nothing outside `src` and `residual`, writes all of
`dst`, and needs nothing from the workspace's earlier contents.
"""

from collections.abc import Callable

import numpy as np

from opkernels.conv.cpu.abi import LINE, Buffers
from opkernels.conv.cpu.epilogue import finisher
from opkernels.conv_gemm.cpu_abi import RowArguments
from opkernels.runtime.cpu.elements import CARRIERS, widening
from opkernels.runtime.cpu.jit import pointer_to
from opkernels.runtime.cpu.simd import ZERO, fma, load, load_part, prefetch, splat, store

ROWS = 4


def row(isa: str, dtype: str) -> Callable[..., None]:
    carrier, widen, finish = CARRIERS[dtype], widening(isa, dtype), finisher(isa, dtype)

    def run_task(io: Buffers, a: RowArguments, task: int, thread: int) -> None:
        layer, depth, width = a.layer, a.layer.group_in, a.width
        workspace, src = io.workspace + thread * a.share, pointer_to(carrier, io.src)
        offsets, values = pointer_to(np.int64, workspace), workspace + a.values_start
        for k in range(0, depth, LINE):
            store(values + k, widen(load_part(src + k, LINE, depth - k)))
        count = 0
        for k in range(depth):
            value = values[k]
            offsets[count], values[count] = (task * depth + k) * width, value
            count += value != 0
        for spare in range(count, count + 2 * ROWS):
            offsets[spare], values[spare] = task * depth * width, 0

        weights, zeros = pointer_to(carrier, a.weights), splat(ZERO, LINE)
        totals, run = workspace + a.sums_start, workspace + (a.sums_start + width)
        for c in range(0, 2 * width, LINE):
            store(totals + c, zeros)
        for k in range(0, count, ROWS):
            for c in range(0, width, LINE):
                total = load(run + c, LINE)
                for i in range(ROWS):
                    prefetch(weights + (offsets[k + ROWS + i] + c))
                    line = widen(load(weights + (offsets[k + i] + c), LINE))
                    total = fma(line, splat(values[k + i], LINE), total)
                store(run + c, total)
            if (k + ROWS) % a.chunk == 0 or k + ROWS >= count:
                for c in range(0, width, LINE):
                    store(totals + c, load(totals + c, LINE) + load(run + c, LINE))
                    store(run + c, zeros)

        first = task * width
        for c in range(first, min(first + width, layer.group_out), LINE):
            total = load(totals + (c - first), LINE) + load(layer.bias + c, LINE)
            finish(total, load(layer.scale + c, LINE), io, layer, c, layer.group_out - c)

    return run_task
