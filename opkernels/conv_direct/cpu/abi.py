"""The launchers pass these arguments to the direct kernels. Sizes and pitches count floats."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._kernels.conv.cpu.abi import Blocks, Layer

# This is the most products that are accumulated in registers. For uint8, their sum stays below
# 2**24, and so is exact in float32.
CHUNK = 256
ROWS = 8  # The register tile for one output channel has this many rows of pixels.


class Planes(NamedTuple):
    layer: Layer
    blocks: Blocks
    weights: Floats  # (groups, panels, depth, tile height)
    offsets: Longs  # of each product's input in the patch, for one slab

    slab: int  # input channels in a patch; a whole group's, if a block has several groups
    panels: int
    block_groups: int
    block_panels: int
    group_blocks: int
    panel_blocks: int
    flat: int  # whether tiles continue from row to row, across the patch's halo

    # One thread's workspace holds the patch, then a plane of accumulators for each output channel.
    acc_row_pitch: int
    acc_pitch: int
    acc_buf_start: int
    share: int


class Depthwise(NamedTuple):
    layer: Layer
    blocks: Blocks
    weights: Floats  # (taps, tap_pitch); bfloat16 for a tile of 32 channels
    tap_pitch: int
    offsets: Longs  # (tap runs, a tile's inputs for one run), from the first window's corner
    columns: Longs  # the column of each entry of `offsets`, in pixels
    zeros: Floats  # one pixel of the source's zeros, which stands in for the padding
    runs_in_row: int
    block_channels: int
    channel_blocks: int

    # One thread's workspace holds the patch, then the accumulator buffer. When the kernel works in
    # place, the workspace holds the offsets of a border tile instead.
    acc_buf_start: int
    share: int
