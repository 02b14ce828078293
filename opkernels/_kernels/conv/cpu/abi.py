"""The blocks that launchers hand to the shared routines. Sizes and pitches count elements."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Floats

LINE = 16  # floats in a cache line
SQUARE = 8  # the side of a transpose


class Buffers(NamedTuple):
    src: Floats  # or another dtype, for the routines that know it
    dst: Floats
    workspace: Floats
    residual: Floats  # absent for uint8


class Layer(NamedTuple):
    """The problem, its epilogue, and the routines for its arrays."""

    batch: int
    height: int
    width: int
    out_height: int
    out_width: int
    channels_in: int
    channels_out: int  # In NHWC, this is the result's pixel stride.
    group_in: int
    group_out: int
    taps_y: int
    taps_x: int
    stride_y: int
    stride_x: int
    dilation_y: int
    dilation_x: int
    pad_top: int
    pad_left: int

    # One for each output channel, and then some spare for a vector that overhangs
    bias: Floats  # int32 for uint8
    scale: Floats  # the slopes, or the multipliers for uint8
    activation: int  # This selects among those of the build.
    quantised: int
    src_zero: int
    dst_zero: int
    limits: Floats  # of a uint8 result, less its zero point

    stage: int  # stage(io, layer, box, view, step_y, step_x)
    write: int  # write(io, layer, box, view)


class Repair(NamedTuple):
    """See repair.py."""

    routine: int  # repair(io, layer, this block, box, view)
    weights: Floats  # in the source's layout, one filter after another
    planar: int  # the view
    everything: int  # whether finite outputs are summed again too


class Box(NamedTuple):
    """Part of one image of the source, where it may reach into the padding, or of the result."""

    image: int
    top: int
    left: int
    rows: int
    columns: int
    channel: int
    channels: int


class View(NamedTuple):
    """Where a box lies in the workspace: pixel by pixel, or planar, channel by channel."""

    data: Floats
    row_pitch: int
    pitch: int  # between pixels, or between planes


class Bands(NamedTuple):
    """How one axis of a block's input lies in its patch: see `blocks.Window`."""

    number: int
    spacing: int  # between their first pixels in the source
    step: int  # between the pixels of one band in the source
    stride: int  # between outputs in the patch
    reach: int  # of one output within a band
    pitch: int  # between them in the patch


class Blocks(NamedTuple):
    """The blocks of output pixels, and the patch that holds the input of one."""

    images: int
    rows: int
    columns: int
    down: int  # how many there are in an image
    across: int
    y: Bands
    x: Bands
    image_pitch: int
    row_pitch: int
    pitch: int
