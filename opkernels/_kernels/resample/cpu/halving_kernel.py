"""Halve an image on the CPU, as a conversion whose cell takes the mean of each 2×2.

Tiling: a task writes some rows of one result, and a step one register of cells. A cell has one
result pixel, or two of bytes, which then fill 16-bit lanes.

Contract: `words` holds the packed source frame, then the result's address. Nothing outside the rows
of the source and the result is touched.
"""

from collections.abc import Callable

from opkernels._backends.cpu.abi import Longs
from opkernels._backends.cpu.jit import pointer_to
from opkernels._backends.cpu.simd import end_streaming
from opkernels._core.expressions import Value
from opkernels._kernels.pixels.cell import Cell, Row
from opkernels._kernels.pixels.conversion import Conversion
from opkernels._kernels.pixels.cpu.cell_code import Step, cell_width
from opkernels._kernels.pixels.cpu.frame import FRAME_WORDS
from opkernels._kernels.pixels.cpu.lines import range_converter
from opkernels._kernels.pixels.cpu.rows import Rows
from opkernels._kernels.pixels.pixel import sample
from opkernels._kernels.resample.cpu.halving import Arguments


def halver(c: Conversion, isa: str) -> Callable[..., None]:
    step, storage, depth = Step(c, _cell(c), isa), c.dtype.numpy.type, len(c.dst.channels)
    inputs, outputs = (Rows(rows, c.dtype, step.cells) for rows in step.cell[2:4])
    locate, convert = inputs.locator(), range_converter(step, inputs, outputs)

    def run_task(words: Longs, a: Arguments, task: int, thread: int) -> None:
        image, top = task // a.image_tasks, task % a.image_tasks * a.task_rows
        dst, width = pointer_to(storage, words[FRAME_WORDS]), 2 * a.out_width
        for y in range(top, min(top + a.task_rows, a.out_height)):
            target = dst + (image * a.out_height + y) * a.out_width * depth
            sources = locate(words, image, y, 2 * a.out_height)
            convert(sources, (target,), 0, width, width, a.non_temporal > 0)
        if a.non_temporal:
            end_streaming()

    return run_task


def _cell(c: Conversion) -> Cell:
    (plane,), pixels = c.src.planes, cell_width(c)
    depth = plane.step

    def mean(x: int, channel: int) -> Value:
        places = ((0, y, (2 * x + i) * depth + channel) for y in (0, 1) for i in (0, 1))
        a, b, d, e = (sample(c, "sample", (), place) for place in places)
        if c.dtype.kind == "f":  # The sum itself could overflow.
            return (a * 0.25 + b * 0.25) + (d * 0.25 + e * 0.25)
        return ((a + b) + (d + e) + 2) >> 2

    inputs = tuple(Row(0, plane, 2, y, 2 * pixels * depth) for y in (0, 1))
    output = Row(0, plane._replace(x_shift=1, y_shift=1), 1, 0, pixels * depth)
    results = tuple(mean(x, channel) for x in range(pixels) for channel in range(depth))
    return Cell(2, 2 * pixels, inputs, (output,), (results,))
