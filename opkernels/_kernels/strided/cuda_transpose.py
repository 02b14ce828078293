"""Changes of layout on CUDA: the launcher of kernels_cuda/ops/transpose.cu."""

import struct
from typing import Any

import numpy as np

from opkernels._backends.cuda.arguments import divisor, ints
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch, register
from opkernels._core.sources import Source
from opkernels._kernels.strided.problem import FLOATS, Copy, Problem, Strided

THREADS, AREA, SIDE = 256, 2048, 32


class Tiles(Strided):
    device, name, tile, dtypes = "cuda", "strided_transpose", (SIDE, SIDE), (*FLOATS, "uint8")

    @property
    def needs(self) -> dict[str, Any]:
        return {"transposition": True}

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        return super().refusal(problem, traits) if _stack(problem) else "it only transposes"

    def cost(self, problem: Problem, traits: Any) -> float:
        """It is ahead of the general kernel, unless its tiles are mostly empty."""
        stack = _stack(problem)
        return -1 if stack and stack.sizes[1] * stack.sizes[2] >= AREA // 4 else 1

    def sources(self, problem: Problem) -> tuple[Source]:
        src, dst = (np.dtype(name).itemsize for name in problem.moved_dtypes)
        sizes = {"SRC_BYTES": src, "DST_BYTES": dst, "THREADS": THREADS, "AREA": AREA}
        return (Source.of("ops/transpose.cu", **sizes),)

    def prepare(self, problem: Problem, param: Any, device: Any) -> Launch:
        stack = _stack(problem)
        assert stack
        (sheets, rows, columns), (dst, src), _ = stack
        width = min(columns, max(SIDE, AREA // rows))
        height = min(rows, AREA // width)
        down, across = ceil_div(rows, height), ceil_div(columns, width)
        settings = struct.pack("6q", rows, columns, *src.steps[::2], *dst.steps[:2])
        settings += ints(*(word for n in (height, width, down, across) for word in divisor(n)))
        (source,), items = self.sources(problem), sheets * down * across * THREADS
        bind = device.binder(source, items, THREADS, (), settings)
        return Launch(lambda src, dst, workspace: bind(dst, src))


def _stack(p: Problem) -> Copy | None:
    """The problem as (sheets, rows, columns), if it transposes a stack of matrices."""
    moves = list(p.launches())
    if len(moves) != 1 or len(p.sources) > 1 or (crossing := moves[0].crossing) is None:
        return None
    move, last = moves[0], len(moves[0].sizes) - 1
    if last > 2 or any(walk.start for walk in move.views):
        return None
    return (
        move.along((1 - crossing, crossing, 2)) if last == 2 else move.with_axis(1).along((2, 0, 1))
    )


KERNELS = register(Tiles())
