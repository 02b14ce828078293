"""Changes of layout on CUDA: the launcher of kernels_cuda/ops/transpose.cu."""

from typing import Annotated, Any, NamedTuple

from opkernels._backends.cuda.arguments import Divisor, divisor
from opkernels._core.device import Accelerator
from opkernels._core.dtypes import FLOATS, UINT8
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array
from opkernels._kernels.strided.copies import Copy, Problem, Strided

THREADS, AREA, SIDE = 256, 2048, 32


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Dst")]
    src: Annotated[Array, CType.pointer("const Src")]
    rows: Index
    columns: Index
    src_sheet: Index
    src_column: Index
    dst_sheet: Index
    dst_row: Index
    height: Divisor  # These two are the sides of a tile.
    width: Divisor
    down: Divisor  # These two count the tiles in a sheet.
    across: Divisor


class Tiles(Strided):
    device, name, tile, dtypes = "cuda", "strided_transpose", (SIDE, SIDE), (*FLOATS, UINT8)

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
        src, dst = problem.copied_dtypes
        return (Source.of("ops/transpose.cu", SRC=src, DST=dst, THREADS=THREADS, AREA=AREA),)

    def prepare(self, problem: Problem, param: Any, device: Accelerator) -> Launch:
        stack = _stack(problem)
        assert stack
        (sheets, rows, columns), (dst, src), _ = stack
        width = min(columns, max(SIDE, AREA // rows))
        height = min(rows, AREA // width)
        down, across = ceil_div(rows, height), ceil_div(columns, width)
        arguments = Arguments(
            dst=PER_CALL, src=PER_CALL, rows=rows, columns=columns,
            src_sheet=src.steps[0], src_column=src.steps[2],
            dst_sheet=dst.steps[0], dst_row=dst.steps[1],
            height=divisor(height), width=divisor(width), down=divisor(down), across=divisor(across),
        )  # fmt: skip
        (source,), items = self.sources(problem), sheets * down * across * THREADS
        bind = device.binder(source, items, THREADS, arguments)
        return Launch(lambda src, dst, workspace: bind(dst, src))


def _stack(p: Problem) -> Copy | None:
    """The problem as (sheets, rows, columns), if it transposes a stack of matrices."""
    moves = list(p.launches())
    if (
        len(moves) != 1
        or len(p.sources) + len(p.outputs) > 2
        or (crossing := moves[0].crossing) is None
    ):
        return None
    move, last = moves[0], len(moves[0].sizes) - 1
    if last > 2 or any(walk.start for walk in move.views):
        return None
    return (
        move.along((1 - crossing, crossing, 2)) if last == 2 else move.with_axis(1).along((2, 0, 1))
    )


KERNELS = (Tiles(),)
