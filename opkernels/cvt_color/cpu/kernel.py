"""Convert colours on the CPU, with a reader, a transform and a writer fused into one loop.

Tiling: a task converts several lines of cells (_kernels/pixels/cell.py), and a step converts one
register of cells. The stores are non-temporal when the frames would not fit in the cache.

Contract: `frames` holds the packed source frame, then the packed result frame. Nothing outside
their rows is read or written. The two frames must not overlap.
"""

from collections.abc import Callable
from typing import Any

from opkernels._backends.cpu.abi import Longs
from opkernels._backends.cpu.jit import inline
from opkernels._backends.cpu.simd import (
    end_streaming,
    load_part,
    store_part,
)
from opkernels._kernels.pixels import cell
from opkernels._kernels.pixels.conversion import Conversion
from opkernels._kernels.pixels.cpu.cell_code import Step, cell_width
from opkernels._kernels.pixels.cpu.frame import FRAME_WORDS
from opkernels._kernels.pixels.cpu.lines import range_converter
from opkernels._kernels.pixels.cpu.rows import Rows, row_finder
from opkernels.cvt_color.cpu.launcher import Arguments


def converter(c: Conversion, isa: str) -> Callable[..., None]:
    convert_line = _line_converter(c, isa)

    def run_task(frames: Longs, a: Arguments, task: int, thread: int) -> None:
        image, line = divmod(task * a.task_lines, a.lines)
        for _ in range(min(a.task_lines, a.all_lines - task * a.task_lines)):
            convert_line(frames, a, image, line)
            image, line = (image, line + 1) if line + 1 < a.lines else (image + 1, 0)
        if a.non_temporal:
            end_streaming()

    return run_task


def _line_converter(c: Conversion, isa: str) -> Any:
    step = Step(c, cell.traced(c, width=cell_width(c)), isa)
    inputs = Rows(step.cell.inputs, c.dtype, step.cells, step.margin)
    outputs = Rows(step.cell.outputs, c.result, step.cells)
    locate_src, locate_dst = inputs.locator(), outputs.locator()
    convert_cells = range_converter(step, inputs, outputs)
    is_mosaic, repeat_border = bool(c.src.mosaic), _border_repeater(c)

    @inline
    def convert_line(frames: Longs, a: Arguments, image: int, line: int) -> None:
        sources = locate_src(frames, image, line, a.height)
        targets = locate_dst(frames + FRAME_WORDS, image, line, a.height)
        convert_cells(sources, targets, 0, a.width, a.width, a.non_temporal > 0)
        if is_mosaic:
            repeat_border(frames + FRAME_WORDS, a, image, line)

    return convert_line


def _border_repeater(c: Conversion) -> Any:
    find_row, step, vector = (
        row_finder(c.result.numpy.type),
        c.dst.planes[0].step,
        64 // c.result.itemsize,
    )
    planes = len(c.dst.planes)

    @inline
    def repeat_border(frame: Longs, a: Arguments, image: int, line: int) -> None:
        """Give a demosaiced image's outermost pixels their neighbours' colours."""
        length = a.width * step
        for plane in range(planes):
            for y in range(max(2 * line, 1), min(2 * line + 2, a.height - 1)):
                row = find_row(frame, plane, image, y)
                for i in range(step):
                    row[i], row[length - step + i] = row[step + i], row[length - 2 * step + i]
                for edge in (0, a.height - 1):
                    if abs(y - edge) == 1:
                        outer = find_row(frame, plane, image, edge)
                        for i in range(0, length, vector):
                            store_part(
                                outer + i, load_part(row + i, vector, length - i), length - i
                            )

    return repeat_border
