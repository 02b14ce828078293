"""The launchers pass these arguments to the CPU's GEMM and GEMV kernels."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Bytes, Doubles, Floats, Longs
from opkernels._kernels.conv.cpu.abi import Blocks, Layer
from opkernels._kernels.conv.structs import Axis

FLOAT64_PIXELS, FLOAT64_OUTS, FLOAT64_CHUNK = 64, 4, 64  # These are float64_kernel.py's tiles.


class Arguments(NamedTuple):
    # If `layer.stage` is null, the kernel reads the source in place. If `layer.write` is null, each
    # tile applies the epilogue itself.
    layer: Layer
    blocks: Blocks
    weights: Floats  # (groups, panels, steps, tile width) in 32-bit words
    offsets: Longs  # of each step's input in the patch: for a full slab, then for the last slab
    column_pitch: int
    sweep: int  # the address of the routine that multiplies, in tiles of `width` channels
    width: int
    itemsize: int  # of the patch

    # blocking.py explains and chooses these sizes.
    slab: int
    slab_steps: int
    steps: int
    chunk: int
    panels: int
    block_panels: int
    pixel_blocks: int
    panel_blocks: int
    weights_dominate: int  # whether neighbouring tasks share weights, and not pixels

    # These fields lay out one thread's workspace, in floats. It holds two tables with an int64 for
    # each slot, the accumulator buffer, and the patch.
    slots: int  # a block's pixels, plus room for a tile or a square that runs past the last
    acc_pitch: int  # between pixels; 0 if tiles go straight to the epilogue and share one buffer
    acc_buf_start: int
    patch_start: int
    share: int


class AmxArguments(NamedTuple):
    """These are the arguments of amx_kernel.py. amx_blocking.py chooses the sizes."""

    layer: Layer  # Its `stage` and its `write` may be null, as in `Arguments`.
    blocks: Blocks  # Its pitches count pixels of the patch.
    weights: Bytes  # (groups, panels, steps, a step as in tile_formats.py)
    ones: Bytes  # the panel that sums a window; null unless there are shifts
    shifts: Floats  # the int32 that was subtracted from each channel's weights, or null
    offsets: Longs  # of each step's input from the window's start, in bytes
    counting: Longs  # 0, 1, ... 15
    pitch: int  # between the rows of a tile, in bytes
    piece_pitch: int
    last_start: int  # No tile starts after this pixel, so that none reads past the source.

    steps: int
    chunk: int
    panels: int
    block_panels: int
    pixel_blocks: int
    panel_blocks: int
    weights_dominate: int

    # These fields lay out one thread's workspace, in floats. It holds four tables with an int64 for
    # each slot, one panel's accumulator buffer, another for the panel of ones, and the patch.
    slots: int
    acc_buf_start: int
    window_sums_start: int
    patch_start: int
    share: int


class PlanarArguments(NamedTuple):
    """These are the arguments of planar_kernel.py."""

    layer: Layer
    weights: Floats  # (groups, panels, depth, tile height)
    chunk: int
    panels: int
    block_panels: int
    block_pixels: int
    panel_blocks: int
    pixel_blocks: int  # in an image
    # These fields lay out one thread's workspace, in floats: the patch, then the accumulators.
    acc_buf_start: int
    share: int


class Float64Arguments(NamedTuple):
    """These are the arguments of float64_kernel.py."""

    z: Axis
    y: Axis
    x: Axis
    border: int
    groups: int
    group_in: int
    group_out: int
    depth: int
    pixels: int  # in an image or a volume of the result
    # These are the arrays' strides.
    src_image: int
    src_channel: int
    src_pixel: int
    out_image: int
    out_channel: int
    out_pixel: int
    weights: Doubles  # (groups, panels, taps, group_in, FLOAT64_OUTS)
    bias: Doubles
    slopes: Doubles
    residual_last: int
    offsets: Longs  # of each step's inputs in the patch
    panels: int
    block_panels: int
    panel_blocks: int
    pixel_blocks: int
    # One thread's workspace has a row of FLOAT64_PIXELS words for the pixels' places, for each step
    # of a chunk, and for each output channel of a block. This counts it in floats.
    share: int


class GemvArguments(NamedTuple):
    """These are the arguments of gemv_kernel.py."""

    layer: Layer
    weights: Floats  # (panels, depth, panel), in the source's dtype
    panel: int  # outputs in a panel
    width: int  # outputs in a task, which takes part of a panel
    chunk: int
    # These fields lay out one thread's workspace, in floats. It holds an int64 offset for each
    # input, the inputs' values, and the accumulator buffer.
    values_start: int
    acc_buf_start: int
    share: int
