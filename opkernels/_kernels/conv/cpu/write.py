"""The `write` routine adds the bias to a box of accumulators, and applies the epilogue to it.

Contract: the routine writes nothing outside the box. It reads the view in whole squares, so up to
seven pixels, or seven planes and a cache line, must be readable past the view's end.

A row of the box is `lines` runs of `length` elements, `spacing` elements apart. The runs are pixels
in NHWC, and channels in NCHW. Partial stores are slow, so a run's last vector may spill into
elements that are written later. `room` is how many elements of the box are contiguous from the
first run's start; in NCHW, every channel has that much room.
"""

from collections.abc import Callable
from typing import Any

from opkernels._backends.cpu.jit import inline, pointer_to, rows, rowwise
from opkernels._backends.cpu.shuffles import load_transposed
from opkernels._backends.cpu.simd import Vector, load
from opkernels._backends.cpu.target import LANES
from opkernels._core.activations import Activation
from opkernels._core.dtypes import DType
from opkernels._kernels.conv.cpu.abi import SQUARE, Box, Buffers, Layer, View
from opkernels._kernels.conv.cpu.epilogue import accumulator_type, make_epilogue


def writer(
    isa: str, dtype: DType, build: tuple[Activation, ...], channels_last: bool, planar: bool
) -> Callable[..., None]:
    transposing = planar == channels_last
    lanes = SQUARE if transposing else max(LANES[isa], 8)
    kind, epilogue = accumulator_type(dtype), make_epilogue(isa, dtype, build)

    def to_pixel(total: Vector, io: Buffers, layer: Layer, c: int, at: int, count: int) -> None:
        bias = load(pointer_to(kind, layer.bias) + c, lanes)
        epilogue(total + bias, load(layer.scale + c, lanes), io, layer, at, count)

    def to_plane(total: Vector, io: Buffers, layer: Layer, c: int, at: int, count: int) -> None:
        epilogue(total + pointer_to(kind, layer.bias)[c], layer.scale[c], io, layer, at, count)

    put = inline(to_pixel if channels_last else to_plane)

    @inline
    def straight(
        io: Buffers, layer: Layer, acc_buf: Any, pitch: int, channel: int,
        at: int, lines: int, spacing: int, length: int, room: int,
    ) -> None:  # fmt: skip
        for line in range(lines):
            spare = room - line * spacing if channels_last else room
            for i in range(0, length, lanes):
                c, count = channel + (i if channels_last else line), max(length, spare) - i
                total = load(acc_buf + (line * pitch + i), lanes)
                put(total, io, layer, c, at + line * spacing + i, count)

    @rowwise
    def put_line(
        total: Vector, j: int, io: Buffers, layer: Layer, c: int,
        at: int, lines: int, spacing: int, count: int, room: int,
    ) -> None:  # fmt: skip
        if j < lines:
            spare = room - j * spacing if channels_last else room
            put(
                total, io, layer, c if channels_last else c + j, at + j * spacing, max(count, spare)
            )

    @inline
    def transposed(
        io: Buffers, layer: Layer, acc_buf: Any, pitch: int, channel: int,
        at: int, lines: int, spacing: int, length: int, room: int,
    ) -> None:  # fmt: skip
        for line in range(0, lines, SQUARE):
            spare = room - line * spacing if channels_last else room
            for i in range(0, length, SQUARE):
                square = load_transposed(acc_buf + (i * pitch + line), pitch, SQUARE, SQUARE)
                c, first = channel + (i if channels_last else line), at + line * spacing + i
                put_line(
                    square, rows(SQUARE), io, layer, c,
                    first, lines - line, spacing, length - i, spare - i,
                )  # fmt: skip

    write_row = transposed if transposing else straight

    def write(io: Buffers, layer: Layer, box: Box, view: View) -> None:
        area, height, width = layer.out_height * layer.out_width, box.rows, box.columns
        whole_rows = width == layer.out_width and layer.box_step_y * layer.box_step_x == 1
        if whole_rows and view.row_pitch == width * (1 if planar else view.pitch):
            height, width = 1, height * width
        image = box.image * area * layer.out_pixel_stride
        if not channels_last and layer.z.out > 1:
            image -= box.image % layer.z.out * area * (layer.out_pixel_stride - 1)
        for y in range(height):
            pixel = (box.top + y * layer.box_step_y) * layer.out_width + box.left
            if channels_last:
                at = image + pixel * layer.out_pixel_stride + box.channel
                lines, spacing, length = (
                    width,
                    layer.out_pixel_stride * layer.box_step_x,
                    box.channels,
                )
                room = width * length if length == spacing and length <= lanes else 0
            else:
                at = image + box.channel * layer.z.out_plane + pixel
                lines, spacing, length = box.channels, layer.z.out_plane, width
                room = (height - y) * width if whole_rows else 0
            acc_buf = pointer_to(kind, view.data) + y * view.row_pitch
            write_row(io, layer, acc_buf, view.pitch, box.channel, at, lines, spacing, length, room)

    return write
