"""This kernel computes a GEMV on the CPU, and skips the weights of inputs that are zero.

Tiling: a task is part of a panel of outputs. It lists the non-zero inputs, and adds their scaled
rows of weights to accumulators in L1. It takes ROWS rows at a time, from ROWS separate parts of the
list, so that each part is a separate stream of memory reads.

Contract: the arguments are in abi.py. The kernel reads nothing outside `src` and `residual`, writes
all of `dst`, and does not depend on the workspace's earlier contents.
"""

from collections.abc import Callable

import numpy as np

from opkernels._backends.cpu.elements import widening
from opkernels._backends.cpu.jit import pointer_to
from opkernels._backends.cpu.simd import ZERO, fma, load, load_part, prefetch, splat, store
from opkernels._core.activations import Activation
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import LINE, Buffers
from opkernels._kernels.conv.cpu.epilogue import make_epilogue
from opkernels.conv_gemm.cpu.abi import GemvArguments

ROWS = 4
SHORT_ROW = 512  # in outputs; longer rows are better left to the hardware prefetcher


def gemv(isa: str, dtype: DType, build: tuple[Activation, ...]) -> Callable[..., None]:
    storage, widen, epilogue = dtype.storage, widening(isa, dtype), make_epilogue(isa, dtype, build)

    def run_task(io: Buffers, a: GemvArguments, task: int, thread: int) -> None:
        layer, depth = a.layer, a.layer.group_in
        panel, left = divmod(task, (a.panel + a.width - 1) // a.width)
        left, top = left * a.width, panel * depth * a.panel
        width = min(a.width, a.panel - left)
        workspace, src = io.workspace + thread * a.share, pointer_to(storage, io.src)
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

        weights, zeros = pointer_to(storage, a.weights), splat(ZERO, LINE)
        acc, chunk_acc = workspace + a.acc_buf_start, workspace + (a.acc_buf_start + width)
        for c in range(0, 2 * width, LINE):
            store(acc + c, zeros)
        part = (count + ROWS - 1) // ROWS
        for k in range(part):
            for c in range(0, width, LINE):
                total = load(chunk_acc + c, LINE)
                for i in range(ROWS):
                    if width <= SHORT_ROW:
                        prefetch(weights + (offsets[i * part + k + 1] + c))
                    line = widen(load(weights + (offsets[i * part + k] + c), LINE))
                    total = fma(line, splat(values[i * part + k], LINE), total)
                store(chunk_acc + c, total)
            if (k + 1) % (a.chunk // ROWS) == 0 or k + 1 == part:
                for c in range(0, width, LINE):
                    store(acc + c, load(acc + c, LINE) + load(chunk_acc + c, LINE))
                    store(chunk_acc + c, zeros)

        first = panel * a.panel + left
        for c in range(first, min(first + width, layer.group_out), LINE):
            total = load(acc + (c - first), LINE) + load(layer.bias + c, LINE)
            epilogue(total, load(layer.scale + c, LINE), io, layer, c, layer.group_out - c)

    return run_task
