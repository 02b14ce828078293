"""This `stage` routine applies a prologue while it copies a box of the source into the workspace.

Contract: as in stage.py, but the source is NHWC, the view is channels-last, and the box has no
padding. The routine reads nothing outside the source, the scale and the shift.
"""

from collections.abc import Callable
from typing import Any

from opkernels._backends.cpu.elements import narrowing, widening
from opkernels._backends.cpu.jit import inline, pointer_to
from opkernels._backends.cpu.scalar_code import activator
from opkernels._backends.cpu.simd import ZERO, fma, load_part, prefetch, store
from opkernels._backends.cpu.target import LANES
from opkernels._core.activations import Activation
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import Box, Layer, PrologueBuffers, View

PIXELS_AHEAD = 4  # the prefetch distance


def stager(
    isa: str, dtype: DType, scale_dtype: DType, per_image: bool, shifted: bool, function: Activation
) -> Callable[..., None]:
    lanes, storage, scale_storage = LANES[isa], dtype.storage, scale_dtype.storage
    widen, widen_scale = widening(isa, dtype), widening(isa, scale_dtype)
    activate, narrow = activator(isa, (function,)), narrowing(isa, dtype)

    @inline
    def vector(src: Any, scale: Any, shift: Any, dst: Any, c: int, count: int) -> None:
        x = widen(load_part(src + c, lanes, count))
        factor = widen_scale(load_part(scale + c, lanes, count))
        y = fma(x, factor, load_part(shift + c, lanes, count)) if shifted else x * factor
        store(dst + c, widen(narrow(activate(0, y, ZERO))))

    def stage(
        io: PrologueBuffers, layer: Layer, box: Box, view: View, step_y: int, step_x: int
    ) -> None:
        first = box.channel + (box.image * layer.channels_in if per_image else 0)
        scale, shift = pointer_to(scale_storage, io.scale) + first, io.shift + box.channel
        step, whole = step_x * layer.src_pixel_stride, box.channels // lanes * lanes
        for row in range(box.rows):
            pixel = (box.image * layer.height + box.top + row * step_y) * layer.width + box.left
            src = pointer_to(storage, io.src) + (pixel * layer.src_pixel_stride + box.channel)
            dst = view.data + row * view.row_pitch
            for _ in range(box.columns):
                for c in range(0, whole, lanes):
                    prefetch(src + (c + PIXELS_AHEAD * step))
                    vector(src, scale, shift, dst, c, lanes)
                if whole < box.channels:
                    vector(src, scale, shift, dst, whole, box.channels - whole)
                src, dst = src + step, dst + view.pitch

    return stage
