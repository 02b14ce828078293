"""This `stage` routine copies float64, one element at a time. Its contract is that of stage.py."""

from collections.abc import Callable

import numpy as np

from opkernels._backends.cpu.borders import bordered
from opkernels._backends.cpu.jit import pointer_to
from opkernels._kernels.conv.cpu.abi import Box, Buffers, Layer, View
from opkernels._kernels.conv.cpu.sources import plane_finder


def stager(channels_last: bool, planar: bool) -> Callable[..., None]:
    find_plane = plane_finder(channels_last)

    def stage(io: Buffers, layer: Layer, box: Box, view: View, step_y: int, step_x: int) -> None:
        src, dst = pointer_to(np.float64, io.src), pointer_to(np.float64, view.data)
        column = layer.src_pixel_stride if channels_last else 1
        for c in range(box.channels):
            plane = find_plane(layer, box.image, box.channel + c)[0]
            for i in range(box.rows):
                y = bordered(box.top + i * step_y, layer.height, layer.border)
                for j in range(box.columns):
                    x = bordered(box.left + j * step_x, layer.width, layer.border)
                    at = i * view.row_pitch + (c * view.pitch + j if planar else j * view.pitch + c)
                    is_zero = min(plane, y, x) < 0
                    dst[at] = 0.0 if is_zero else src[plane + (y * layer.width + x) * column]

    return stage
