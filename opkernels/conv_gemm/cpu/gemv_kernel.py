"""One row times a matrix on the CPU.

Tiling: a task is part of a panel of outputs. It lists the inputs that are not zero, and adds their
rows of weights to sums in L1: ROWS at a time, from as many parts of the list, so that each is a
stream of its own.

Contract: arguments as in abi.py. Reads nothing outside `src` and `residual`, writes all of
`dst`, and needs nothing from the workspace's earlier contents.
"""

from collections.abc import Callable

import numpy as np

from opkernels._backends.cpu.elements import widening
from opkernels._backends.cpu.jit import pointer_to
from opkernels._backends.cpu.simd import ZERO, fma, load, load_part, prefetch, splat, store
from opkernels._core.activations import Activation
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import LINE, Buffers
from opkernels._kernels.conv.cpu.epilogue import finisher
from opkernels.conv_gemm.cpu.abi import RowArguments

ROWS = 4
SHORT = 512  # outputs; the processor fetches longer rows better by itself


def gemv(isa: str, dtype: DType, build: tuple[Activation, ...]) -> Callable[..., None]:
    carrier, widen, finish = dtype.storage, widening(isa, dtype), finisher(isa, dtype, build)

    def run_task(io: Buffers, a: RowArguments, task: int, thread: int) -> None:
        layer, depth = a.layer, a.layer.group_in
        panel, left = divmod(task, (a.panel + a.width - 1) // a.width)
        left, top = left * a.width, panel * depth * a.panel
        width = min(a.width, a.panel - left)
        workspace, src = io.workspace + thread * a.share, pointer_to(carrier, io.src)
        offsets, values = pointer_to(np.int64, workspace), workspace + a.values_start
        for k in range(0, depth, LINE):
            store(values + k, widen(load_part(src + k, LINE, depth - k)))
        count = 0
        for k in range(depth):
            value = values[k]
            offsets[count], values[count] = top + k * a.panel + left, value
            count += value != 0
        for spare in range(count, count + ROWS + 1):
            offsets[spare], values[spare] = top + left, 0

        weights, zeros = pointer_to(carrier, a.weights), splat(ZERO, LINE)
        totals, run = workspace + a.sums_start, workspace + (a.sums_start + width)
        for c in range(0, 2 * width, LINE):
            store(totals + c, zeros)
        part = (count + ROWS - 1) // ROWS
        for k in range(part):
            for c in range(0, width, LINE):
                total = load(run + c, LINE)
                for i in range(ROWS):
                    if width <= SHORT:
                        prefetch(weights + (offsets[i * part + k + 1] + c))
                    line = widen(load(weights + (offsets[i * part + k] + c), LINE))
                    total = fma(line, splat(values[i * part + k], LINE), total)
                store(run + c, total)
            if (k + 1) % (a.chunk // ROWS) == 0 or k + 1 == part:
                for c in range(0, width, LINE):
                    store(totals + c, load(totals + c, LINE) + load(run + c, LINE))
                    store(run + c, zeros)

        first = panel * a.panel + left
        for c in range(first, min(first + width, layer.group_out), LINE):
            total = load(totals + (c - first), LINE) + load(layer.bias + c, LINE)
            finish(total, load(layer.scale + c, LINE), io, layer, c, layer.group_out - c)

    return run_task
