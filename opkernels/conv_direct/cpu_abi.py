"""The arguments that the launchers hand to the direct kernels. Sizes and pitches count floats."""

from typing import NamedTuple

from opkernels.conv.cpu.abi import Blocks, Layer
from opkernels.runtime.cpu.abi import Floats, Longs

# The most products in one running sum. With bytes it then stays below 2**24, and so is exact.
CHUNK = 256
PIXELS = 7  # in a depthwise tile: with seven weights and an input, they fit sixteen registers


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
    layer: Layer  # with no `stage`, the source is read in place and tiles finish their sums
    blocks: Blocks
    weights: Floats  # (panels, taps, lanes)
    runs: Longs  # the offset and the column of each one's first tap, from the window's corner
    zeros: Floats  # a vector of them
    runs_in_row: int
    block_channels: int
    channel_blocks: int

    # One thread's workspace: the patch, and then the sums
    sums_start: int
    share: int
