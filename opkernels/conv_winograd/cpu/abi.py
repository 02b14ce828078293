"""launcher.py passes these arguments to kernel.py. Sizes and pitches count floats.

A point is one element of a transformed tile. Each point has its own GEMM over the channels.
"""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._kernels.conv.cpu.abi import Layer, Repair


class TileAxis(NamedTuple):
    """A TileAxis describes the Winograd tiles along one axis.

    With a dilation d, the pixels that lie d apart form a phase, which is an undilated convolution.
    """

    inputs: int
    outputs: int
    phases: int
    tiles: int  # in a phase
    forward: int  # the addresses of the routines in transform.py
    inverse: int


class StridedView(NamedTuple):
    """A strided view locates the vectors of 16 floats that a transform reads or writes."""

    data: Floats
    step: int  # between the vectors of one transform
    outer: int  # between transforms, in the outer loop
    inner: int  # between transforms, in the inner loop


class Arguments(NamedTuple):
    layer: Layer
    y: TileAxis
    x: TileAxis
    weights: Floats  # (groups, panels, points, channels, tile width), or as in tile_formats.py
    point_pitch: int  # This and the next are in the weights.
    channel_pitch: int
    multiply: int  # the address of the routine that multiplies, in panels of `width` channels
    width: int
    offsets: Longs  # of each step of a slab, within a point's inputs
    repair: Repair
    in_place: int  # whether rows inside the image can be read from the source, with no staging
    result_bytes: int  # of an element, to prefetch the NHWC result; 0 for NCHW

    slab: int  # input channels that are transformed together
    panels: int
    sheet: int  # panels that are multiplied, and then inverse-transformed, together
    block_tiles: int
    block_panels: int
    tile_blocks: int
    panel_blocks: int
    weights_dominate: int  # whether neighbouring tasks share weights, and not tiles
    # One pass of a transform takes at most this many tiles and channels, so that it stays in L1.
    strip_tiles: int
    strip_channels: int

    # One thread's workspace holds a patch of the source or a box of results, then `lines` (tiles
    # that are transformed along one axis only), the transformed inputs, the accumulator buffer,
    # and the masks of missing.py.
    lines_pitch: int  # between rows of `lines`
    inputs_pitch: int  # between points of (points, planes, block_tiles, a cache line)
    acc_pitch: int  # between points of (panels, points, tiles, tile width)
    lines_start: int
    inputs_start: int
    acc_buf_start: int
    masks_start: int
    share: int
