"""These `stage` routines are for a source that has a border other than zeros, or a third axis.

Contract: that of stage.py, but no zero follows an odd bfloat16 channel. A pixel's channels may come
from several planes of the source, so `stager` stores them exactly, and no vector spills into its
neighbours.
"""

from collections.abc import Callable
from typing import Any

from opkernels._backends.cpu.borders import bordered
from opkernels._backends.cpu.jit import inline, outline, pointer_to
from opkernels._backends.cpu.simd import splat, store_part
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import Box, Buffers, Layer, View
from opkernels._kernels.conv.cpu.sources import plane_finder
from opkernels._kernels.conv.cpu.stage import Run, columns_inside, copier, plane_stager


@inline
def _source_size(layer: Layer) -> int:
    z = layer.z
    channels = layer.channels_in // z.taps if z.channels < layer.group_in else layer.channels_in
    return (layer.batch // z.out * z.src_plane - 1) * layer.src_pixel_stride + channels


def planar_stager(
    isa: str, source: DType, dtype: DType, channels_last: bool, planar: bool, patch_dtype: DType
) -> Callable[..., None]:
    """Return a faster routine for a border of zeros and a planar patch, where vectors may spill."""
    stage_plane = plane_stager(isa, source, dtype, channels_last, planar, patch_dtype)
    find_plane = plane_finder(channels_last)

    def stage(io: Buffers, layer: Layer, box: Box, view: View, step_y: int, step_x: int) -> None:
        size, done = _source_size(layer), 0
        while done < box.channels:
            plane, count = find_plane(layer, box.image, box.channel + done)
            count = min(count, box.channels - done)
            stage_plane(io, layer, box, view, step_y, step_x, plane, size, done, count)
            done += count

    return stage


def stager(
    isa: str, source: DType, dtype: DType, channels_last: bool, planar: bool, patch_dtype: DType
) -> Callable[..., None]:
    storage, kind, find_plane = source.storage, patch_dtype.storage, plane_finder(channels_last)
    copy, widen, lanes = copier(isa, source, dtype, channels_last, planar, patch_dtype, store_part)

    @inline
    def clear(layer: Layer, dst: Any, lines: int, pitch: int, length: int) -> None:
        zeros = widen(splat(storage(layer.src_zero), lanes), layer)
        for line in range(lines):
            for i in range(0, length, lanes):
                store_part(dst + (line * pitch + i), zeros, length - i)

    @outline
    def stage_row(
        io: Buffers, layer: Layer, box: Box, row: int, step: int, begin: int, end: int,
        channels: int, dst: Any, pitch: int,
    ) -> None:  # fmt: skip
        """Copy the row that starts at offset `row` of the source, or zeros if that is negative."""
        column, size, x = layer.src_pixel_stride if channels_last else 1, _source_size(layer), 0
        while x < box.columns:
            at, last = bordered(box.left + x * step, layer.width, layer.border), x + 1
            if row < 0:
                at, last = -1, box.columns
            elif at < 0 or begin <= x < end:
                last = begin if x < begin else end if x < end else box.columns
            first, pixels = dst + (x if planar else x * pitch), last - x
            if at >= 0:
                start = row + at * column
                run = Run(pointer_to(storage, io.src) + start, size - start, pixels, step * column)
                copy(layer, run, channels, first, pitch)
            elif planar:
                clear(layer, first, channels, pitch, pixels)
            else:
                clear(layer, first, pixels, pitch, channels)
            x = last

    def stage(io: Buffers, layer: Layer, box: Box, view: View, step_y: int, step_x: int) -> None:
        (begin, end), done = columns_inside(layer, box, step_x), 0
        line = layer.width * (layer.src_pixel_stride if channels_last else 1)
        while done < box.channels:
            plane, count = find_plane(layer, box.image, box.channel + done)
            count = min(count, box.channels - done)
            first = pointer_to(kind, view.data) + (done * view.pitch if planar else done)
            for i in range(box.rows):
                y = bordered(box.top + i * step_y, layer.height, layer.border)
                row, dst = -1 if min(plane, y) < 0 else plane + y * line, first + i * view.row_pitch
                stage_row(io, layer, box, row, step_x, begin, end, count, dst, view.pitch)
            done += count

    return stage
