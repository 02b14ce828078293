"""Launchers pass these structs to the shared routines. Sizes and pitches count elements."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import ByteConstants, Bytes, Doubles, Floats, Longs

LINE = 16  # floats in a cache line
SQUARE = 8  # the side of a square that is transposed in registers


class Buffers(NamedTuple):
    src: Floats  # Routines that are compiled for another dtype cast these pointers.
    dst: Floats
    workspace: Floats
    residual: Floats  # null if there is none


class PrologueBuffers(NamedTuple):
    """These are the buffers of a layer that has a prologue. Its other routines see `Buffers`."""

    src: Floats
    dst: Floats
    workspace: Floats
    residual: Floats
    scale: Floats
    shift: Floats  # null if there is none


class Depth(NamedTuple):
    """This is the axis that `Problem.as_planes` folded away. In two dimensions it has one pixel."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    out: int
    channels: int  # of a group in the source
    src_plane: int  # In NCHW, this and the next are the arrays' pitches between channels.
    out_plane: int


class Layer(NamedTuple):
    """A Layer holds the problem's sizes, its epilogue, and the routines that access its arrays."""

    batch: int
    height: int
    width: int
    out_height: int
    out_width: int
    channels_in: int
    src_pixel_stride: int  # In NCHW, this and the next are the arrays' channel counts.
    out_pixel_stride: int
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
    border: int  # an index into `geometry.BORDERS`
    z: Depth

    # `bias` and `scale` have a value for each output channel, and padding for a vector's over-read.
    bias: Floats  # int32 for uint8
    scale: Floats  # the leaky ReLU's slopes or, for uint8, the multipliers that requantize
    activation: int  # an index into the activations that the kernel was compiled with
    residual_last: int
    quantised: int
    src_zero: int
    rounding: ByteConstants  # This and the next two are a uint8 layer's `Requantisation`.
    table: Bytes
    addition: ByteConstants

    stage: int  # the address of stage(io, layer, box, view, step_y, step_x)
    write: int  # the address of write(io, layer, box, view)
    # A box of the result has every so many rows and columns. Only NHWC may have steps above 1.
    box_step_y: int = 1
    box_step_x: int = 1


class Repair(NamedTuple):
    """These are the arguments of the routine in repair.py, which recomputes outputs directly."""

    routine: int  # the address of repair(io, layer, this struct, box, view)
    weights: Floats  # in the source's layout, one filter after another
    planar: int  # whether the view is planar
    recompute_all: int  # whether finite outputs are recomputed too


class Box(NamedTuple):
    """A box is part of one image of the source or the result. A source box may include padding."""

    image: int
    top: int
    left: int
    rows: int
    columns: int
    channel: int
    channels: int


class View(NamedTuple):
    """A view locates a box in the workspace, where it is either channels-last or planar."""

    data: Floats
    row_pitch: int
    pitch: int  # between pixels or, if the view is planar, between planes


class Bands(NamedTuple):
    """Bands describe the layout of one axis of a patch. See `blocks.Window`."""

    number: int
    spacing: int  # between the first pixels of consecutive bands, in the source
    step: int  # between the pixels of one band in the source
    stride: int  # between the windows of consecutive outputs, in the patch
    reach: int  # the extent of one output's window within a band
    pitch: int  # between bands, in the patch


class Blocks(NamedTuple):
    """This struct divides the output pixels into blocks, and lays out the patch of one block."""

    images: int
    rows: int
    columns: int
    down: int  # the number of blocks down an image
    across: int  # the number of blocks across an image
    y: Bands
    x: Bands
    image_pitch: int
    row_pitch: int
    pitch: int


class Transform(NamedTuple):
    points: int
    taps: int
    matrix: Doubles


class Packing(NamedTuple):
    """These are the arguments of pack_kernel.py. A negative offset stands for zeros."""

    size: int  # of the source
    rows: Longs  # the offsets of each task's rows
    columns: Longs  # the offsets within a row, in whole chunks
    bundle_starts: Longs  # the first bundle of each chunk, and then their count
    bases: Longs  # each bundle's offset within a row
    targets: Longs  # the place in its chunk of each of a bundle's lanes
    blocks: int  # This and the next two are the layout's A, B and C.
    width: int
    halves: int
    steps: int
    chunk_steps: int
    chunk_columns: int
    chunks: int
    y: Transform
    x: Transform
    share: int
