"""The arguments that cpu.py hands to cpu_kernel.py. Sizes and pitches count floats."""

from typing import NamedTuple

from opkernels.runtime.cpu.abi import Floats, Longs

LINE = 16  # floats in a cache line
SQUARE = 8  # NCHW results are transposed in squares of this side


class Buffers(NamedTuple):
    src: Floats
    dst: Floats
    workspace: Floats
    residual: Floats


class Arguments(NamedTuple):
    weights: Floats  # (groups, panels, depth, tile width)
    bias: Floats  # (groups, panels, tile width)
    slope: Floats
    offsets: Longs  # of each product's input in the patch, for one slab

    # The problem
    batch: int
    height: int
    width: int
    out_height: int
    out_width: int
    groups: int
    group_in: int
    group_out: int
    taps: int
    stride_y: int
    stride_x: int
    pad_top: int
    pad_left: int
    dilation_y: int
    dilation_x: int
    activation: int

    # Its blocks: see cpu_blocking.py
    slab: int
    chunk: int
    panels: int
    block_images: int
    block_rows: int
    block_columns: int
    block_panels: int
    row_blocks: int
    column_blocks: int
    pixel_blocks: int
    panel_blocks: int
    weights_dominate: int  # if so, neighbouring tasks share weights; if not, pixels

    # The patch
    in_place: int
    bands_y: int
    reach_y: int
    band_pitch_y: int
    bands_x: int
    reach_x: int
    band_pitch_x: int
    image_pitch: int
    row_pitch: int
    column_pitch: int
    channel_pitch: int

    # One thread's workspace
    share: int
    slots: int  # a block's pixels, and room for a tile or a square that overhangs them
    patch_start: int
