"""This module converts a range of a line's cells on the CPU, in steps of one register.

The last step is shifted back to end with the range. A step that would read or write outside a row
is staged through the stack instead.
"""

from typing import Any

from opkernels._backends.cpu.jit import inline, on_stack, outline
from opkernels._kernels.pixels.cpu.cell_code import Step
from opkernels._kernels.pixels.cpu.rows import Rows


def range_converter(step: Step, inputs: Rows, outputs: Rows) -> Any:
    store, cells, margin, pixels = step.storer(), step.cells, step.margin, step.cell.width
    move_src, move_dst = inputs.mover(), outputs.mover()
    prefetch_src, prefetch_dst = inputs.prefetcher(), outputs.prefetcher()
    (sample, src_size, spare_src), (result, dst_size, spare_dst) = inputs.spares(), outputs.spares()
    # Every unaligned store of 64 bytes would straddle two cache lines.
    past_a_line, aligns = outputs.aligner(), step.isa == "avx512"
    stage, unstage = inputs.stager(), outputs.unstager()

    @outline
    def run(sources: Any, targets: Any, first: int, end: int, streams: bool) -> None:
        # Shifted steps overlap, and it is slow to stream to the same line twice.
        shifts = aligns and not streams and end - first > 8 * cells
        skew = past_a_line(move_dst(targets, first)) if shifts else 0
        for x in range(first - skew, end, cells):
            at = min(max(x, first), end - cells)
            src, dst = move_src(sources, at), move_dst(targets, at)
            prefetch_src(src)
            if not streams:
                prefetch_dst(dst)
            store(src, dst, streams)

    @outline
    def run_staged(sources: Any, targets: Any, x: int, width: int) -> None:
        src, dst = spare_src(on_stack(sample, src_size)), spare_dst(on_stack(result, dst_size))
        stage(src, sources, x, width)
        run(src, dst, 0, cells, False)
        unstage(targets, dst, x, width)

    @inline
    def convert_range(
        sources: Any, targets: Any, left: int, right: int, width: int, streams: bool
    ) -> None:
        """Convert at least the pixels from `left` to `right`, of rows that have `width`.

        `streams` asks for non-temporal stores, and `end_streaming` must then follow.
        """
        x, end = left // pixels, (right + pixels - 1) // pixels
        if x < margin:
            run_staged(sources, targets, 0, width)
            x = cells
        inner = min(width // pixels - margin, end)
        inner -= (inner - x) % cells if inner < end else 0  # A staged step takes the rest.
        if inner >= cells + margin and inner > x:
            run(sources, targets, x, inner, streams)
            x = inner
        while x < end:
            run_staged(sources, targets, x, width)
            x += cells

    return convert_range
