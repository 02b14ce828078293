"""This `stage` routine applies a prologue while it copies a box of the source into the workspace.

Contract: as in stage.py, but the source is NHWC, the view is channels-last, and the box has no
padding. The routine reads nothing outside the source, the scale and the shift.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu.elements import narrowing, widening
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._backends.cpu.scalar_code import activator
from opkernels._backends.cpu.simd import ZERO, Vector, fma, load_part, prefetch, splat, store
from opkernels._backends.cpu.target import LANES
from opkernels._core.dtypes import FLOAT32, DType
from opkernels._kernels.conv.cpu.abi import Box, Layer, PrologueBuffers, View
from opkernels._kernels.conv.prologue import Prologue

PIXELS_AHEAD = 4  # the prefetch distance


def reader(isa: str, dtype: DType, prologue: Prologue, lanes: int) -> Any:
    """Return a helper that applies the prologue to `count` channels of the pixel at `src`.

    The channels start at the box's channel number `c`. The result is float32, not yet rounded, and
    its other lanes are zero.
    """
    _, per_image, shifted, function, pooled = prologue
    storage, activate = prologue.dtype.storage, activator(isa, (function,))
    widen, widen_scale = widening(isa, dtype), widening(isa, prologue.dtype)

    @inline
    def read(io: PrologueBuffers, layer: Layer, box: Box, src: Any, c: int, count: int) -> Vector:
        first = box.channel + c + (box.image * layer.channels_in if per_image else 0)
        x = widen(load_part(src + c, lanes, count))
        scale = widen_scale(load_part(pointer_to(storage, io.scale) + first, lanes, count))
        if not shifted:
            return activate(0, x * scale, ZERO)
        shift = load_part(io.shift + (box.channel + c), lanes, count)
        return activate(0, fma(x, scale, shift), ZERO)

    @inline
    def mean(io: PrologueBuffers, layer: Layer, box: Box, src: Any, c: int, count: int) -> Vector:
        total = splat(ZERO, lanes)
        share = splat(np.float32(1 / (layer.stride_y * layer.stride_x)), lanes)
        for y in range(layer.stride_y):
            for x in range(layer.stride_x):
                pixel = src + (y * layer.width + x) * layer.src_pixel_stride
                total = fma(read(io, layer, box, pixel, c, count), share, total)
        return total

    return mean if pooled else read


def stager(isa: str, dtype: DType, prologue: Prologue, patch_dtype: DType) -> Callable[..., None]:
    """Return the routine. `patch_dtype` is float32, or the source's own."""
    lanes = LANES[isa] * 4 // patch_dtype.itemsize
    storage, kind = dtype.storage, patch_dtype.storage
    read, narrow = reader(isa, dtype, prologue, lanes), narrowing(isa, dtype)
    widen = widening(isa, dtype) if patch_dtype == FLOAT32 else inline(lambda raw: raw)

    def stage(
        io: PrologueBuffers, layer: Layer, box: Box, view: View, step_y: int, step_x: int
    ) -> None:
        step, whole = step_x * layer.src_pixel_stride, box.channels // lanes * lanes
        for row in range(box.rows):
            pixel = (box.image * layer.height + box.top + row * step_y) * layer.width + box.left
            src = pointer_to(storage, io.src) + (pixel * layer.src_pixel_stride + box.channel)
            dst = pointer_to(kind, view.data) + row * view.row_pitch
            for _ in range(box.columns):
                for c in range(0, whole, lanes):
                    prefetch(src + (c + PIXELS_AHEAD * step))
                    store(dst + c, widen(narrow(read(io, layer, box, src, c, lanes))))
                if whole < box.channels:
                    rest = read(io, layer, box, src, whole, box.channels - whole)
                    store(dst + whole, widen(narrow(rest)))
                src, dst = src + step, dst + view.pitch

    return stage
