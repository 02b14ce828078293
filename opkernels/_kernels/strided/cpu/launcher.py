"""Strided moves on the CPU: the arguments of the kernels in cpu_kernel.py."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu import compiler
from opkernels._backends.cpu.target import Traits
from opkernels._backends.cpu.threads import Parallel
from opkernels._backends.host import Cpu
from opkernels._core.integers import ceil_div, round_up
from opkernels._core.kernel import Launch, in_turn, unpacked
from opkernels._core.tensor import Array
from opkernels._kernels.strided.copies import Copy, Problem, Strided
from opkernels._kernels.strided.cpu.abi import LANES, SHARE, SQUARE, TILE, Arguments

TASK = 8192  # elements
CROSSING_COLUMNS = 256  # so that the lines of a transposition are still cached for their next use


class Vectors(Strided):
    device, name, tile = "cpu", "strided_vectors", (SQUARE, LANES)

    def prepare(self, problem: Problem, param: Any, device: Cpu) -> Launch:
        moves = [
            (move.views, _parallel(problem, move, device.traits)) for move in problem.launches()
        ]

        def bind(src: Array, dst: Array, workspace: Array) -> Callable[[], None]:
            sources, results = unpacked(src), unpacked(dst)
            return in_turn(*(
                parallel.bind(workspace, results[target.array], *(sources[v.array] for v in views))
                for (target, *views), parallel in moves
            ))  # fmt: skip

        return Launch(bind, workspace=8 * SHARE * max(p.threads for _, p in moves))


def _parallel(p: Problem, move: Copy, traits: Traits) -> Parallel:
    crossing, last = move.crossing, len(move.sizes) - 1
    if last == 0:
        move, last = move.with_axis(1).along((1, 0)), 1
    down = _row_axis(move) if crossing is None else crossing
    move = move.along([*(axis for axis in range(last) if axis != down), down, last])
    *sizes, rows, columns = move.sizes
    block_columns = min(columns, TILE if crossing is None else CROSSING_COLUMNS)
    block_rows = min(rows, round_up(TASK // block_columns, 1 if crossing is None else 2 * SQUARE))
    box, block = (
        (math.prod(sizes), rows, columns),
        (ceil_div(TASK, block_rows * block_columns), block_rows, block_columns),
    )
    steps = np.array([walk.steps for walk in move.views], np.int64).T.copy()
    functions, taken, values = move.encoded_chain()
    with np.errstate(over="ignore"):
        arguments = Arguments(
            *box, *block, len(sizes), np.array(sizes, np.int64),
            len(move.views), np.array([walk.start for walk in move.views], np.int64),
            steps[-2], steps[-1], steps,
            len(functions), np.array(functions, np.int64), np.array(taken, np.int64),
            np.array(values, np.float32).repeat(LANES),
        )  # fmt: skip
    factory = "chained" if crossing is None else "transposed"
    kernel = compiler.function(
        f"opkernels._kernels.strided.cpu.kernel:{factory}", traits.isa, *p.copied_dtypes
    )
    return Parallel(kernel, arguments, math.prod(map(ceil_div, box, block)), traits.threads)


def _row_axis(move: Copy) -> int:
    """The last but one, unless it is so short that finding each sheet would take the time."""
    *sizes, columns = move.sizes
    return len(sizes) - 1 if sizes[-1] * columns >= 8 * LANES else int(np.argmax(sizes))


KERNELS = (Vectors(),)
