"""A task's block of output pixels, and the zero-padded copy of the input that it reads."""

from typing import Any, NamedTuple

from opkernels.conv_gemm.cpu_abi import Arguments
from opkernels.runtime.cpu.abi import Floats, Longs
from opkernels.runtime.cpu.jit import inline
from opkernels.runtime.cpu.simd import ZERO, load_part, splat, store


class Region(NamedTuple):
    """A block's first output along each axis, and then its size there."""

    image: int
    top: int
    left: int
    images: int
    lines: int
    columns: int


@inline
def find_region(a: Arguments, block: int) -> Region:
    image = block // (a.column_blocks * a.row_blocks) * a.block_images
    top = block // a.column_blocks % a.row_blocks * a.block_rows
    left = block % a.column_blocks * a.block_columns
    images, lines = min(a.block_images, a.batch - image), min(a.block_rows, a.out_height - top)
    return Region(image, top, left, images, lines, min(a.block_columns, a.out_width - left))


@inline
def list_pixels(
    a: Arguments, at: Region, channels_last: bool, starts: Longs, targets: Longs
) -> int:
    """Where each pixel's window starts in the patch, and where it goes in `dst`; then -1."""
    channels, pixels = a.groups * a.group_out, 0
    step = channels if channels_last else 1
    for n in range(at.images):
        image = (at.image + n) * a.out_height * a.out_width * channels
        for y in range(at.lines):
            start = n * a.image_pitch + y * a.stride_y * a.row_pitch
            target = image + ((at.top + y) * a.out_width + at.left) * step
            for x in range(at.columns):
                starts[pixels] = start + x * a.stride_x * a.column_pitch
                targets[pixels] = target + x * step
                pixels += 1
    for spare in range(pixels, a.slots):
        starts[spare], targets[spare] = 0, -1
    return pixels


def stager(lanes: int, channels_last: bool) -> Any:
    """Patch rows are written in order and in whole vectors, each overhanging into the next."""

    @inline
    def clear(dst: Floats, count: int) -> None:
        for i in range(0, count, lanes):
            store(dst + i, splat(ZERO, lanes))

    @inline
    def copy(dst: Floats, src: Floats, count: int) -> None:
        for i in range(0, count, lanes):
            store(dst + i, load_part(src + i, lanes, count - i))

    @inline
    def stage_row(
        a: Arguments, at: Region, dst: Floats, row: Floats, inside: bool, slab: int
    ) -> None:
        pitch, step = a.column_pitch, a.groups * a.group_in if channels_last else 1
        span = (at.columns - 1) * a.stride_x + a.reach_x
        for band in range(a.bands_x):
            x = at.left * a.stride_x - a.pad_left + band * a.dilation_x
            begin = min(max(-x, 0), span)
            end = min(max(a.width - x, begin), span) if inside else begin
            clear(dst, begin * pitch)
            if pitch == step:
                copy(dst + begin * pitch, row + (x + begin) * step, (end - begin) * pitch)
            else:
                for i in range(begin, end):
                    copy(dst + i * pitch, row + (x + i) * step, slab)
            clear(dst + end * pitch, (span - end) * pitch)
            dst = dst + a.band_pitch_x

    @inline
    def stage(
        src: Floats, a: Arguments, at: Region, patch: Floats, channel: int, slab: int
    ) -> None:
        """Copy what a block reads of `slab` channels, with zeros for padding."""
        channels, area = a.groups * a.group_in, a.height * a.width
        row_step, channel_step = (a.width * channels, 1) if channels_last else (a.width, area)
        for n in range(at.images):
            for plane in range(1 if channels_last else slab):
                image = src + ((at.image + n) * area * channels + (channel + plane) * channel_step)
                for band in range(a.bands_y):
                    dst = patch + (
                        n * a.image_pitch + plane * a.channel_pitch + band * a.band_pitch_y
                    )
                    top = at.top * a.stride_y - a.pad_top + band * a.dilation_y
                    for y in range(top, top + (at.lines - 1) * a.stride_y + a.reach_y):
                        stage_row(a, at, dst, image + y * row_step, 0 <= y < a.height, slab)
                        dst = dst + a.row_pitch

    return stage
