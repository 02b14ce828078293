"""These helpers keep NaN inputs, such as markers for missing data, out of Winograd's transforms.

A NaN would spoil its whole tile, and every output of that tile would need a direct sum. So it is
replaced by zero, and the outputs whose windows hold it are set to NaN afterwards. Each tile has a
mask of those outputs, with a bit for each in row-major order.
"""

import numpy as np

from opkernels._backends.cpu.abi import Floats
from opkernels._backends.cpu.jit import inline, outline, pointer_to
from opkernels._backends.cpu.scalar_code import lanewise
from opkernels._backends.cpu.simd import ZERO, lane_sum, load, load_part, splat, store
from opkernels._core.scalars import if_less
from opkernels._kernels.conv.cpu.abi import LINE, Box, View
from opkernels.conv_winograd.cpu.abi import Arguments

_without_nan = lanewise(lambda x: if_less(-1, abs(x), x, 0))
_count_nan = lanewise(lambda x: if_less(-1, abs(x), 0, 1))


@inline
def masks_of(a: Arguments, workspace: Floats) -> Floats:
    return pointer_to(np.int64, workspace + a.masks_start)


@outline
def clear_nans(a: Arguments, workspace: Floats, tile: int, tiles: int, channels: int) -> None:
    """Clear the NaNs of a strip's patch, and mark the masks of its tiles from number `tile` on."""
    masks, pitch = masks_of(a, workspace) + tile, (channels + LINE - 1) // LINE * LINE
    for row in range(a.y.inputs):
        rows_reading = 0  # This has the first bit of each row of outputs that reads this row.
        for y in range(max(row - a.layer.taps_y + 1, 0), min(row + 1, a.y.outputs)):
            rows_reading |= 1 << y * a.x.outputs
        for column in range((tiles - 1) * a.x.outputs + a.x.inputs):
            pixel, found = workspace + (row * a.lines_pitch + column * pitch), splat(ZERO, LINE)
            for c in range(0, channels, LINE):
                found = found + _count_nan(load_part(pixel + c, LINE, channels - c))
            if lane_sum(found) == 0:
                continue
            for c in range(0, channels, LINE):
                store(pixel + c, _without_nan(load(pixel + c, LINE)))
            for own in range(tiles):
                x = column - own * a.x.outputs
                if 0 <= x < a.x.inputs:
                    run = (2 << min(x, a.x.outputs - 1)) - (1 << max(x - a.layer.taps_x + 1, 0))
                    masks[own] = masks[own] | run * rows_reading


@outline
def restore_nans(a: Arguments, workspace: Floats, tile: int, box: Box, view: View) -> None:
    """Set the marked outputs of a strip to NaN. `tile` is the number of its first tile."""
    masks, nan = masks_of(a, workspace) + tile, splat(np.float32(np.nan), LINE)
    for x in range(box.columns):
        own, place = divmod(x, a.x.outputs)
        for y in range(box.rows):
            if masks[own] >> (y * a.x.outputs + place) & 1:
                for c in range(0, box.channels, LINE):
                    store(view.data + (y * view.row_pitch + x * view.pitch + c), nan)
