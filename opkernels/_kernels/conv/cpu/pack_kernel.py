"""This kernel packs a matrix of weights into a `Layout`, or transforms it for Winograd.

Tiling: a task takes LINE rows and a chunk of the depth. It first lists their columns as vectors in
the workspace. Rows that are adjacent in the source load as such. Otherwise it transposes bundles of
columns, each of which lies within LINE elements of a row.

Contract: the arguments are in abi.py. The kernel reads nothing outside `src`, and writes all of
`dst`. It rounds as `Layout.pack` does.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import Longs
from opkernels._backends.cpu.casts import caster
from opkernels._backends.cpu.jit import inline, on_stack, pointer_to, rows, rowwise
from opkernels._backends.cpu.shuffles import interleave, transpose
from opkernels._backends.cpu.simd import Vector, fma, load, load_part, splat, store, store_part
from opkernels._core.dtypes import FLOAT32, FLOAT64, DType
from opkernels._kernels.conv.cpu.abi import LINE, Buffers, Packing

ROW_VALUES = 8 * LINE  # A row of a Winograd filter has at most 8 taps.


def packer(
    isa: str, src: DType, rounding: DType, dst: DType, run: int, transforms: bool
) -> Callable[..., None]:
    """Return the kernel. `run` is the layout's D, which is 1 or 2."""
    real = FLOAT64 if dst == FLOAT64 else FLOAT32
    stored, kind, written, zero = src.storage, real.storage, dst.storage, real.storage(0)
    narrow, widen = caster(isa, src, rounding), caster(isa, rounding, real)
    finish, transform = caster(isa, real, dst), _transformer(isa)

    @rowwise
    def read_row(i: int, a: Packing, first: Any, starts: Longs, base: int) -> Vector:
        count = a.size - starts[i] - base if starts[i] >= 0 else 0
        return widen(narrow(load_part(first + (starts[i] + base), LINE, count)))

    @rowwise
    def keep(column: Vector, i: int, lines: Any, targets: Longs) -> None:
        store(lines + targets[i] * LINE, column)

    @inline
    def list_columns(a: Packing, first: Any, starts: Longs, chunk: int, lines: Any) -> None:
        columns, count = a.columns + chunk * a.chunk_columns, 0
        while count < LINE and starts[0] >= 0 and starts[count] == starts[0] + count:
            count += 1
        adjacent = True
        for i in range(count, LINE):
            adjacent = adjacent and starts[i] < 0
        for i in range(a.chunk_columns):
            if columns[i] < 0:
                store(lines + i * LINE, splat(zero, LINE))
            elif adjacent:
                raw = load_part(first + (starts[0] + columns[i]), LINE, count)
                store(lines + i * LINE, widen(narrow(raw)))
        for i in range(a.bundle_starts[chunk], 0 if adjacent else a.bundle_starts[chunk + 1]):
            square = transpose(read_row(rows(LINE), a, first, starts, a.bases[i]))
            keep(square, rows(LINE), lines, a.targets + i * LINE)

    @inline
    def write(line: Any, target: Any, count: int) -> None:
        if run == 1:
            store_part(target, finish(load(line, LINE)), count)
        else:
            pair = finish(load(line, LINE)), finish(load(line + LINE, LINE))
            store_part(target, interleave(pair), 2 * count)

    def run_task(io: Buffers, a: Packing, task: int, thread: int) -> None:
        task, chunk = divmod(task, a.chunks)
        starts, first = a.rows + task * LINE, pointer_to(stored, io.src)
        block, lane = divmod(task, (a.width + LINE - 1) // LINE)
        (panel, block), lane = divmod(block, a.blocks), lane * LINE
        count, begin = min(a.width - lane, LINE), chunk * a.chunk_steps
        steps, out = min(a.steps - begin, a.chunk_steps), pointer_to(written, io.dst)
        lines = pointer_to(kind, io.workspace + thread * a.share)
        if a.width == a.blocks == run == 1 and not transforms:  # A lone row is simply gathered.
            for i in range(begin * a.halves, (begin + steps) * a.halves):
                value = splat(zero, 1)
                if min(starts[0], a.columns[i]) >= 0:
                    value = widen(narrow(load(first + (starts[0] + a.columns[i]), 1)))
                store(out + (panel * a.steps * a.halves + i), finish(value))
            return
        list_columns(a, first, starts, chunk, lines)
        for i in range(steps):
            line = lines + i * a.halves * run * LINE
            if transforms:
                at = (panel * a.y.points * a.x.points * a.steps + begin + i) * a.width + lane
                transform(a, pointer_to(np.float32, line), pointer_to(np.float32, out + at), count)
                continue
            at = ((panel * a.steps + begin + i) * a.blocks + block) * a.halves
            for c in range(a.halves):
                write(line + c * run * LINE, out + ((at + c) * a.width + lane) * run, count)

    return run_task


def _transformer(isa: str) -> Any:
    widen, narrow = caster(isa, FLOAT32, FLOAT64), caster(isa, FLOAT64, FLOAT32)

    @inline
    def transform(a: Packing, taps: Any, dst: Any, count: int) -> None:
        y, x, down = a.y, a.x, on_stack(np.float64, ROW_VALUES)
        for i in range(y.points):
            for s in range(x.taps):
                total = splat(0.0, LINE)
                for r in range(y.taps):
                    tap = widen(load(taps + (r * x.taps + s) * LINE, LINE))
                    total = fma(tap, splat(y.matrix[i * y.taps + r], LINE), total)
                store(down + s * LINE, total)
            for j in range(x.points):
                total = splat(0.0, LINE)
                for s in range(x.taps):
                    factor = splat(x.matrix[j * x.taps + s], LINE)
                    total = fma(load(down + s * LINE, LINE), factor, total)
                store_part(dst + (i * x.points + j) * a.steps * a.width, narrow(total), count)

    return transform
