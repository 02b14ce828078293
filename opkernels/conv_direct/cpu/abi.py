"""The arguments that the launchers hand to the direct kernels. Sizes and pitches count floats."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._kernels.conv.cpu.abi import Blocks, Layer

# The most products in one running sum. With bytes it then stays below 2**24, and so is exact.
CHUNK = 256


class Planes(NamedTuple):
    layer: Layer
    blocks: Blocks
    weights: Floats  # (groups, panels, depth, tile height)
    offsets: Longs  # of each product's input in the patch, for one slab

    slab: int  # input channels in a patch; all of them, where a block has several groups
    panels: int
    block_groups: int
    block_panels: int
    group_blocks: int
    panel_blocks: int
    flat: int  # whether tiles run on from row to row, over the patch's border

    # One thread's workspace: the patch, and then a plane of sums for each output channel
    sums_row_pitch: int
    sums_pitch: int
    sums_start: int
    share: int


class Depthwise(NamedTuple):
    layer: Layer
    blocks: Blocks
    weights: Floats  # (taps, tap_pitch)
    tap_pitch: int
    offsets: Longs  # (runs, inputs that a run takes in a tile), from the first window's corner
    columns: Longs  # the same, in pixels across
    zeros: Floats  # a pixel of them
    runs_in_row: int
    block_channels: int
    channel_blocks: int

    # One thread's workspace: the patch and then the sums; or, in place, a tile's own offsets
    sums_start: int
    share: int
