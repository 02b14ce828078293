"""These `stage` routines copy a box of the source into the patch of amx_kernel.py.

The patch is a plane for each piece of each 64 bytes of channels, so that a tile's 16 pixels are
contiguous. The view's pitches count pixels of 64 bytes. A folded patch gives each output column a
pixel that holds its window's whole row, which fills the tiles when there are few channels.

Contract: a routine takes every `step_y`th row and `step_x`th column from the box's corner, and
reads nothing outside the source. Floats past the last channel are zero, since 0 × Inf is NaN.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu.borders import bordered
from opkernels._backends.cpu.elements import narrowing, widening
from opkernels._backends.cpu.jit import inline, on_stack, outline, pointer_to
from opkernels._backends.cpu.simd import load_part, splat, store, store_rows
from opkernels._core.dtypes import FLOAT32, DType
from opkernels._kernels.conv.cpu import general_stage
from opkernels._kernels.conv.cpu import prologue as prologues
from opkernels._kernels.conv.cpu import stage as plain
from opkernels._kernels.conv.cpu.abi import Box, Layer, PrologueBuffers, View
from opkernels._kernels.conv.cpu.sources import plane_finder
from opkernels._kernels.conv.cpu.tile_formats import Format
from opkernels._kernels.conv.cpu.tile_product import splitter
from opkernels._kernels.conv.prologue import Prologue
from opkernels.conv_gemm.cpu.amx_blocking import MAX_FOLDED

ROW = 8 * MAX_FOLDED  # the elements of a row that wait on the stack
_ROW_AND_SPARE = ROW + 64


def from_pixels(
    isa: str, dtype: DType, form: Format, prologue: Prologue | None, is_plain: bool
) -> Callable[..., None]:
    """Return the routine that reads NHWC directly. It does not fold.

    Unless the problem `is_plain`, each plane of the source must fill whole planes of the patch.
    """
    storage, kind, lanes = dtype.storage, _kind(form), form.depth
    read = _prologue_reader(isa, dtype, form, prologue) if prologue else _reader(isa, dtype, form)
    copy, pieces, find_plane = _copier(read, form), form.pieces, plane_finder(True)

    @inline
    def pad(layer: Layer, box: Box, dst: Any, pitch: int, begin: int, end: int) -> None:
        for plane in range((box.channels + lanes - 1) // lanes * pieces if begin < end else 0):
            for x in range(begin, end):
                store(dst + (plane * pitch + x) * lanes, splat(kind(layer.src_zero), lanes))

    def stage(
        io: PrologueBuffers, layer: Layer, box: Box, view: View, step_y: int, step_x: int
    ) -> None:
        begin, end = plain.columns_inside(layer, box, step_x)
        for row in range(box.rows):
            dst = pointer_to(kind, view.data) + row * view.row_pitch * lanes
            y = box.top + row * step_y
            first, last = (begin, end) if 0 <= y < layer.height else (0, 0)
            pixel = (box.image * layer.height + y) * layer.width + box.left + first * step_x
            src = pointer_to(storage, io.src) + (pixel * layer.src_pixel_stride + box.channel)
            pad(layer, box, dst, view.pitch, 0, first)
            step, inside = step_x * layer.src_pixel_stride, dst + first * lanes
            copy(io, layer, box, src, step, last - first, box.channels, inside, view.pitch)
            pad(layer, box, dst, view.pitch, last, box.columns)

    def general(
        io: PrologueBuffers, layer: Layer, box: Box, view: View, step_y: int, step_x: int
    ) -> None:
        (begin, end), stride, done = (
            plain.columns_inside(layer, box, step_x),
            layer.src_pixel_stride,
            0,
        )
        while done < box.channels:
            plane, count = find_plane(layer, box.image, box.channel + done)
            count = min(count, box.channels - done)
            part = Box(box.image, box.top, box.left, box.rows, box.columns, box.channel, count)
            first = pointer_to(kind, view.data) + done * pieces * view.pitch
            for row in range(box.rows):
                dst, x = first + row * view.row_pitch * lanes, 0
                y = bordered(box.top + row * step_y, layer.height, layer.border)
                while x < box.columns:
                    at, last = bordered(box.left + x * step_x, layer.width, layer.border), x + 1
                    if min(plane, y) < 0:
                        at, last = -1, box.columns
                    elif begin <= x < end:
                        last = end
                    if at < 0:
                        pad(layer, part, dst, view.pitch, x, last)
                    else:
                        src = pointer_to(storage, io.src) + (
                            plane + (y * layer.width + at) * stride
                        )
                        step, own = step_x * stride, dst + x * lanes
                        copy(io, layer, part, src, step, last - x, count, own, view.pitch)
                    x = last
            done += count

    return stage if is_plain else general


def through_rows(
    isa: str, source: DType, dtype: DType, form: Format, channels_last: bool, folded: bool,
    is_plain: bool,
) -> Callable[..., None]:  # fmt: skip
    """Return the routine that first copies part of a row to the stack, as padded NHWC."""
    staged = dtype if form.pieces == 1 else FLOAT32
    stager = plain.stager if is_plain else general_stage.stager
    stage_row = outline(stager(isa, source, dtype, channels_last, False, staged))
    copy, storage = _copier(_reader(isa, staged, form), form), staged.storage
    kind, lanes, pieces = _kind(form), form.depth, form.pieces

    def stage(
        io: PrologueBuffers, layer: Layer, box: Box, view: View, step_y: int, step_x: int
    ) -> None:
        row, c = on_stack(storage, _ROW_AND_SPARE), 0
        taps, gap, step = (layer.taps_x, step_x, 1) if folded else (1, 1, step_x)
        while c < box.channels:
            channels = box.channels if folded else min(lanes, box.channels - c)
            most, buffer = (ROW // channels - taps) // gap + 1, pointer_to(np.float32, row)
            for y in range(box.rows):
                x, first = 0, c // lanes * pieces * view.pitch + y * view.row_pitch
                while x < box.columns:
                    count = min(most, box.columns - x)
                    top, left = box.top + y * step_y, box.left + x * step_x
                    columns = (count - 1) * gap + taps
                    part = Box(box.image, top, left, 1, columns, box.channel + c, channels)
                    stage_row(io, layer, part, View(buffer, 0, channels), 1, step)
                    dst, length = pointer_to(kind, view.data) + (first + x) * lanes, taps * channels
                    copy(io, layer, box, row, gap * channels, count, length, dst, view.pitch)
                    x += count
            c += channels

    return stage


def _kind(form: Format) -> type:
    return np.uint8 if form.of_bytes else np.uint16


def _copier(read: Any, form: Format) -> Any:
    lanes, pieces = form.depth, form.pieces

    @inline
    def copy(
        io: PrologueBuffers, layer: Layer, box: Box,
        src: Any, step: int, pixels: int, length: int, dst: Any, pitch: int,
    ) -> None:  # fmt: skip
        """Copy runs of `length` elements, which start `step` apart, to neighbouring pixels."""
        whole, pitch = length // lanes * lanes, pitch * lanes
        for _ in range(pixels):
            plane = dst
            for c in range(0, whole, lanes):
                store_rows(plane, pitch, read(io, layer, box, src, c, lanes))
                plane = plane + pieces * pitch
            if whole < length:
                store_rows(plane, pitch, read(io, layer, box, src, whole, length - whole))
            src, dst = src + step, dst + lanes

    return copy


def _reader(isa: str, dtype: DType, form: Format) -> Any:
    """Return a helper like `prologue.reader`, which gives a tuple of pieces."""
    lanes, widen, split = form.depth, widening(isa, dtype), splitter(form.pieces)

    def whole(io: PrologueBuffers, layer: Layer, box: Box, src: Any, c: int, count: int) -> Any:
        return (load_part(src + c, lanes, count),)

    def pieces(io: PrologueBuffers, layer: Layer, box: Box, src: Any, c: int, count: int) -> Any:
        return split(widen(load_part(src + c, lanes, count)))

    return inline(whole if form.pieces == 1 else pieces)


def _prologue_reader(isa: str, dtype: DType, form: Format, prologue: Prologue) -> Any:
    read = prologues.reader(isa, dtype, prologue, form.depth)
    narrow, widen = narrowing(isa, dtype, may_flush=True), widening(isa, dtype)
    split = splitter(form.pieces)

    def whole(io: PrologueBuffers, layer: Layer, box: Box, src: Any, c: int, count: int) -> Any:
        return (narrow(read(io, layer, box, src, c, count)),)

    def pieces(io: PrologueBuffers, layer: Layer, box: Box, src: Any, c: int, count: int) -> Any:
        return split(widen(narrow(read(io, layer, box, src, c, count))))

    return inline(whole if form.pieces == 1 else pieces)
