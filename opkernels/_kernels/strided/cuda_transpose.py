"""Launch kernels_cuda/ops/transpose.cu, a shared-memory transposition for layout changes."""

import math
from typing import Annotated, Any, NamedTuple

from opkernels._backends.cuda.arguments import Divisor, divisor
from opkernels._core.device import Accelerator
from opkernels._core.integers import ceil_div
from opkernels._core.kernel import Launch
from opkernels._core.sources import Source
from opkernels._core.structs import PER_CALL, CType, Index
from opkernels._core.tensor import Array
from opkernels._kernels.strided.copies import Copy, Problem, Strided

THREADS, TILE_AREA, TILE_SIDE = 256, 2048, 32


class Arguments(NamedTuple):
    dst: Annotated[Array, CType.pointer("Dst")]
    src: Annotated[Array, CType.pointer("const Src")]
    rows: Index
    columns: Index
    src_matrix_stride: Index  # The four strides are in elements.
    src_column_stride: Index
    dst_matrix_stride: Index
    dst_row_stride: Index
    height: Divisor  # rows per tile
    width: Divisor  # columns per tile
    tiles_down: Divisor  # tiles down one matrix
    tiles_across: Divisor  # tiles across one matrix


class Tiles(Strided):
    device, name, tile = "cuda", "strided_transpose", (TILE_SIDE, TILE_SIDE)

    @property
    def needs(self) -> dict[str, Any]:
        return {"transposition": True}

    def refusal(self, problem: Problem, traits: Any) -> str | None:
        return (
            super().refusal(problem, traits)
            if as_batched_transpose(problem)
            else "it only transposes"
        )

    def cost(self, problem: Problem, traits: Any) -> float:
        """Rank ahead of the general strided kernel, unless the tiles would be mostly empty."""
        batch = as_batched_transpose(problem)
        return -1 if batch and batch.sizes[1] * batch.sizes[2] >= TILE_AREA // 4 else 1

    def sources(self, problem: Problem) -> tuple[Source]:
        src, dst = problem.copied_dtypes
        sizes = {"THREADS": THREADS, "TILE_AREA": TILE_AREA, "WIDTH": _run_width(problem)}
        return (Source.of("ops/transpose.cu", SRC=src, DST=dst, **sizes),)

    def prepare(self, problem: Problem, param: Any, device: Accelerator) -> Launch:
        batch = as_batched_transpose(problem)
        assert batch
        (matrices, rows, columns), (dst, src), _ = batch
        run = _run_width(problem)
        width = min(columns, max(TILE_SIDE, TILE_AREA // rows)) // run * run
        height = min(rows, TILE_AREA // width) // run * run
        tiles_down, tiles_across = ceil_div(rows, height), ceil_div(columns, width)
        arguments = Arguments(
            dst=PER_CALL, src=PER_CALL, rows=rows, columns=columns,
            src_matrix_stride=src.steps[0], src_column_stride=src.steps[2],
            dst_matrix_stride=dst.steps[0], dst_row_stride=dst.steps[1],
            height=divisor(height), width=divisor(width),
            tiles_down=divisor(tiles_down), tiles_across=divisor(tiles_across),
        )  # fmt: skip
        (source,), items = self.sources(problem), matrices * tiles_down * tiles_across * THREADS
        bind = device.binder(source, items, THREADS, arguments)
        return Launch(lambda src, dst, workspace: bind(dst, src))


def _run_width(p: Problem) -> int:
    """Return how many elements a thread moves in one access: 16 bytes' worth if all are aligned."""
    batch, width = as_batched_transpose(p), 16 // max(d.itemsize for d in p.copied_dtypes)
    assert batch
    (matrices, *sizes), (dst, src), _ = batch
    between = (dst.steps[0], src.steps[0]) if matrices > 1 else ()
    return width if math.gcd(width, *sizes, dst.steps[1], src.steps[2], *between) == width else 1


def as_batched_transpose(p: Problem) -> Copy | None:
    """Return the problem as a (matrices, rows, columns) copy if it is a batched transposition."""
    copies = list(p.launches())
    if (
        len(copies) != 1
        or len(p.sources) + len(p.outputs) > 2
        or (transposed_axis := copies[0].transposed_axis) is None
    ):
        return None
    copy, last = copies[0], len(copies[0].sizes) - 1
    if last > 2 or any(view.start for view in copy.views):
        return None
    return (
        copy.along((1 - transposed_axis, transposed_axis, 2))
        if last == 2
        else copy.with_axis(1).along((2, 0, 1))
    )


KERNELS = (Tiles(),)
