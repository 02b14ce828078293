"""This kernel computes a depthwise convolution on the CPU, with a channel in each SIMD lane.

Tiling: the register tile is a few outputs of a row by 16 channels. Taps are taken in runs of `run`
neighbours, and each input that a run needs is loaded once for all the outputs that read it. Runs of
one tap support any stride and dilation. NHWC is read and written in place, with a pixel of zeros
standing in for the padding. Anything else is staged into a patch. Given the registers, a tile of
bfloat16 has 32 channels, and sums the even and the odd ones apart, as that widens them fastest.

Contract: the arguments are in abi.py. The kernel reads nothing outside `src` and `residual`, and
writes all of `dst`. Products are accumulated in the order of the taps.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._backends.cpu.elements import unzipped_bfloat16
from opkernels._backends.cpu.jit import distance, inline, outline, pointer_to, rows, rowwise
from opkernels._backends.cpu.numbers import convert
from opkernels._backends.cpu.shuffles import interleave, split
from opkernels._backends.cpu.simd import ZERO, Vector, load, splat
from opkernels._core.activations import Activation
from opkernels._core.dtypes import FLOAT32, DType
from opkernels._kernels.conv.cpu.abi import LINE, Buffers, Layer, View
from opkernels._kernels.conv.cpu.elements import widener
from opkernels._kernels.conv.cpu.epilogue import accumulator_type, make_epilogue
from opkernels._kernels.conv.cpu.patch import Region, find_region, stage_patch, write_region
from opkernels._kernels.conv.cpu.product import repeated
from opkernels.conv_direct.cpu.abi import CHUNK, Depthwise
from opkernels.conv_direct.cpu.accumulators import sliding_sum, store_or_add


def depthwise(
    isa: str, pixels: int, lanes: int, run: int, stride: int,
    in_place: DType | None, build: tuple[Activation, ...], volume: bool,
) -> Callable[..., None]:  # fmt: skip
    """Return the kernel. If `run` is 1, `stride` is 1 too, and the offsets hold the real stride.

    `in_place` is the dtype of the arrays, or None for the kernel that stages any of them.
    """
    span, dtype = (pixels - 1) * stride + run, in_place or FLOAT32
    unzips, add_run = lanes > LINE, sliding_sum(pixels, run, stride)
    widen = _unzip if unzips else widener(isa, dtype)
    widen_weights, packed = (_unzip, np.uint16) if unzips else (widener(isa, FLOAT32), np.float32)

    @rowwise
    def read_input(j: int, layer: Layer, corner: Any, offsets: Longs) -> Vector:
        return widen(load(corner + offsets[j], lanes), layer)

    @rowwise
    def read_weights(j: int, a: Depthwise, first: int) -> Vector:
        raw = load(pointer_to(packed, a.weights) + (first + j * a.tap_pitch), lanes)
        return widen_weights(raw, a.layer)

    @inline
    def accumulate(
        a: Depthwise, corner: Floats, offsets: Longs, c: int, begin: int, end: int, planes: int
    ) -> Any:
        """Accumulate the tap runs from `begin` to `end`, for the channels from `c` on.

        The same runs of the following planes of taps are added too, for `planes` in all.
        """
        acc, in_plane = repeated(rows(pixels), splat(ZERO, lanes)), a.layer.taps_y * a.runs_in_row
        for plane in range(planes if volume else 1):
            for k in range(begin + plane * in_plane, end + plane * in_plane):
                weights = read_weights(rows(run), a, k * run * a.tap_pitch + c)
                inputs = read_input(rows(span), a.layer, corner, offsets + k * span)
                acc = add_run(acc, inputs, weights)
        return acc

    if in_place:
        convolve = _in_place(
            accumulate, make_epilogue(isa, dtype, build), dtype, pixels, lanes, span
        )
    else:
        convolve = _staged(accumulate, pixels, run)

    def run_task(io: Buffers, a: Depthwise, task: int, thread: int) -> None:
        block, channel_block = divmod(task, a.channel_blocks)
        first = channel_block * a.block_channels
        channels = min(a.block_channels, a.layer.channels_in - first)
        if volume:  # Neighbouring planes share most of their inputs, so they are taken in turn.
            in_plane, depth = a.blocks.down * a.blocks.across, a.layer.z.out
            (n, part), plane = divmod(block // depth, in_plane), block % depth
            block = (n * depth + plane) * in_plane + part
        region = find_region(a.layer, a.blocks, block)
        convolve(io, a, io.workspace + thread * a.share, region, first, channels)

    return run_task


@inline
def _unzip(raw: Vector, layer: Layer) -> Vector:
    return unzipped_bfloat16(raw)


@inline
def _taps_inside(start: int, size: int, taps: int, dilation: int) -> tuple[int, int]:
    """Return the range of a window's taps that lie inside an axis."""
    return max(dilation - 1 - start, 0) // dilation, min(
        (size - start + dilation - 1) // dilation, taps
    )


def _staged(accumulate: Any, pixels: int, run: int) -> Any:
    chunk = CHUNK // run

    @inline
    def convolve(
        io: Buffers, a: Depthwise, patch: Floats, at: Region, first: int, channels: int
    ) -> None:
        b, runs = a.blocks, a.layer.taps_y * a.runs_in_row
        acc_buf = View(patch + a.acc_buf_start, b.columns * b.pitch, b.pitch)
        stage_patch(io, a.layer, b, at, patch, 4, first, channels)
        for k in range(0, runs, chunk):
            for y in range(at.lines):
                for x in range(0, at.columns, pixels):
                    corner = patch + (y * b.y.stride * b.row_pitch + x * b.x.stride * b.pitch)
                    stored = acc_buf.data + (y * acc_buf.row_pitch + x * b.pitch)
                    for c in range(0, channels, LINE):
                        end = min(k + chunk, runs)
                        acc = accumulate(a, corner + c, a.offsets, first + c, k, end, 1)
                        store_or_add(a.layer, acc, rows(pixels), stored + c, b.pitch, k == 0)
        write_region(io, a.layer, at, acc_buf, 0, first, channels)

    return convolve


def _in_place(
    accumulate: Any, epilogue: Any, dtype: DType, pixels: int, lanes: int, span: int
) -> Any:
    storage, kind = dtype.storage, accumulator_type(dtype)

    @rowwise
    def write_pixel(
        total: Vector, i: int, io: Buffers, a: Depthwise, c: int, at: int, count: int, bias: Vector
    ) -> None:
        if i < count:
            sums = convert(interleave(split(total, LINE)), kind) + bias
            scale = load(a.layer.scale + c, lanes)
            epilogue(sums, scale, io, a.layer, at + i * a.layer.out_pixel_stride, lanes)

    @outline
    def tile(
        io: Buffers, a: Depthwise, corner: Floats, offsets: Longs, begin: int, end: int,
        planes: int, first: int, channels: int, target: int, count: int,
    ) -> None:  # fmt: skip
        for i in range(0, channels, lanes):
            c = first + min(i, channels - lanes)  # The last vector overlaps the one before.
            acc = accumulate(a, corner + c, offsets, c, begin, end, planes)
            bias = load(pointer_to(kind, a.layer.bias) + c, lanes)
            write_pixel(acc, rows(pixels), io, a, c, target + c, count, bias)

    @inline
    def convolve(
        io: Buffers, a: Depthwise, workspace: Floats, at: Region, first: int, channels: int
    ) -> None:
        layer, b, edge = a.layer, a.blocks, pointer_to(np.int64, workspace)
        z, in_plane = layer.z, layer.taps_y * a.runs_in_row
        entries, (n, plane) = z.taps * in_plane * span, divmod(at.image, z.out)
        front = plane * z.stride - z.before
        near, far = _taps_inside(front, z.size, z.taps, z.dilation)
        for y in range(at.top, at.top + at.lines):
            # Rows of taps that lie in the padding are skipped.
            top = y * layer.stride_y - layer.pad_top
            high, low = _taps_inside(top, layer.height, layer.taps_y, layer.dilation_y)
            begin, end = (
                near * in_plane + high * a.runs_in_row,
                near * in_plane + low * a.runs_in_row,
            )
            row = (at.image * layer.out_height + y) * layer.out_width
            for x in range(at.left, at.left + at.columns, pixels):
                left, offsets = x * layer.stride_x - layer.pad_left, a.offsets
                first_input = (n * z.size + front) * b.image_pitch + top * b.row_pitch
                corner = pointer_to(storage, io.src) + (first_input + left * b.pitch)
                if left < 0 or left + a.columns[entries - 1] >= layer.width:
                    offsets, zeros = edge, distance(corner, pointer_to(storage, a.zeros))
                    for i in range(entries):
                        edge[i] = a.offsets[i] if 0 <= left + a.columns[i] < layer.width else zeros
                target, count = (row + x) * layer.out_pixel_stride, layer.out_width - x
                tile(io, a, corner, offsets, begin, end, far - near, first, channels, target, count)

    return convolve
