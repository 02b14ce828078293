"""The arguments that cpu.py hands to cpu_kernel.py. Sizes and pitches count floats.

A bin is one vector of frequencies: its real parts, and then its imaginary parts.
"""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Floats
from opkernels._kernels.conv.cpu.abi import Layer, Repair


class Fft(NamedTuple):
    """A tile's transform."""

    rows: int
    columns: int
    points: int  # complex ones: half the tile
    bins: int
    factors: Floats  # (nodes, 2), for the nodes of more than one vector
    last_factors: Floats  # (squares, nodes of a vector, 2, lanes), with a vector in each lane
    forward: int  # the routines of cpu_transform.py
    inverse: int


class Filters(NamedTuple):
    """For the kernel that transforms the weights."""

    fft: Fft
    taps_y: int
    taps_x: int
    group_in: int
    group_out: int
    slab: int
    share: int


class Arguments(NamedTuple):
    layer: Layer
    fft: Fft
    weights: Floats  # (groups, slabs, bins, group_out, slab) bins
    repair: Repair  # of a whole plane
    few_products: int
    add_outliers: int  # the routine of cpu_outliers.py

    tiles_y: int  # in an image
    tiles_x: int
    slab: int  # input channels that are multiplied together
    slabs: int
    block_tiles: int
    block_outs: int
    tile_blocks: int
    out_blocks: int

    # One thread's workspace: a few planes of a tile each, and then these
    planes: int
    plane_pitch: int
    inputs_pitch: int  # between the frequencies of (bins, block_tiles, slab) bins
    sums_pitch: int  # between those of (bins, block_tiles, block_outs)
    inputs_start: int
    sums_start: int
    share: int
