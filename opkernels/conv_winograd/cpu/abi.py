"""The arguments that cpu.py hands to cpu_kernel.py. Sizes and pitches count floats."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._kernels.conv.cpu.abi import Layer, Repair


class Side(NamedTuple):
    """The tiles along one axis."""

    inputs: int
    outputs: int
    tiles: int  # in an image
    forward: int  # the routines of cpu_transform.py
    inverse: int


class StridedView(NamedTuple):
    """Where a transform finds its lines of 16 floats, or leaves them."""

    data: Floats
    step: int  # between those of one transform
    outer: int  # between transforms, in each of two loops
    inner: int


class Arguments(NamedTuple):
    layer: Layer
    y: Side
    x: Side
    weights: Floats  # (groups, panels, points, group_in, tile width)
    offsets: Longs  # of each channel of a slab, within a point's inputs
    repair: Repair
    in_place: int  # whether rows inside the image can be read where they lie
    result_bytes: int  # of an element, to prefetch the NHWC result; 0 for NCHW

    slab: int  # input channels that are transformed together
    panels: int
    sheet: int  # panels that are multiplied, and then transformed back, together
    block_tiles: int
    block_panels: int
    tile_blocks: int
    panel_blocks: int
    weights_dominate: int  # if so, neighbouring tasks share weights; if not, tiles
    strip_tiles: int  # the most that one pass of a transform takes,
    strip_channels: int  # so that it stays in L1

    # One thread's workspace: a patch of the source or a box of results, and then these
    lines_pitch: int  # between rows of what is transformed along one axis only
    inputs_pitch: int  # between points of (points, channels / 16, block_tiles, 16)
    sums_pitch: int  # between points of (panels, points, tiles, tile width)
    lines_start: int
    inputs_start: int
    sums_start: int
    share: int
