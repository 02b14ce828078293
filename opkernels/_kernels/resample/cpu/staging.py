"""This module converts a block's source rows ahead of resampling, on the CPU.

It serves the conversions whose pixels depend on their neighbours, which the vertical filter cannot
read one row at a time. Converted lines go into consecutive slots of the workspace.
"""

from typing import Any

from opkernels._backends.cpu.abi import Longs
from opkernels._backends.cpu.jit import inline, rows, rowwise
from opkernels._kernels.pixels import cell
from opkernels._kernels.pixels.conversion import Conversion
from opkernels._kernels.pixels.cpu.cell_code import Step
from opkernels._kernels.pixels.cpu.lines import range_converter
from opkernels._kernels.pixels.cpu.rows import Rows
from opkernels._kernels.resample.cpu.launcher import Arguments


def row_stager(c: Conversion, isa: str) -> Any:
    step = Step(c, cell.traced(c), isa)
    inputs = Rows(step.cell.inputs, c.dtype, step.cells, step.margin)
    convert = range_converter(step, inputs, Rows(step.cell.outputs, c.result, step.cells))
    locate, height, channels = inputs.locator(), step.cell.height, len(c.dst.channels)
    border = int(bool(c.src.mosaic))  # These outermost pixels repeat their neighbours' colours.

    @rowwise
    def row_in(start: Any, row: int, pitch: int) -> Any:
        return start + row * pitch

    @inline
    def stage_row(
        frame: Longs, a: Arguments, image: int, y: int, left: int, right: int, slots: Any,
        state: Longs,
    ) -> Any:  # fmt: skip
        """Return row `y`, converted from `left` to `right`.

        `state` holds the last line that was converted and its slot, which start at -1. A block
        never goes back past a line that it skipped.
        """
        line, row = divmod(min(max(y, border), a.height - 1 - border), height)
        pitch = a.width * channels
        if line > state[0]:
            state[0], state[1] = line, state[1] + 1
            targets = row_in(slots + state[1] * height * pitch, rows(height), pitch)
            first, end = max(left - border, 0), min(right + border, a.width)
            convert(locate(frame, image, line, a.height), targets, first, end, a.width, False)
            for target in targets:
                for i in range(border * channels):
                    target[i] = target[channels + i]
                    target[pitch - channels + i] = target[pitch - 2 * channels + i]
        return slots + ((state[1] + line - state[0]) * height + row) * pitch

    return stage_row
