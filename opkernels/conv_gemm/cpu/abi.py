"""The launchers pass these arguments to the CPU's GEMM and GEMV kernels."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Bytes, Floats, Longs
from opkernels._kernels.conv.cpu.abi import Blocks, Layer


class Arguments(NamedTuple):
    # If `layer.stage` is null, the kernel reads the source in place. If `layer.write` is null, each
    # tile applies the epilogue itself.
    layer: Layer
    blocks: Blocks
    weights: Floats  # (groups, panels, steps, tile width) in 32-bit words
    offsets: Longs  # of each step's input in the patch: for a full slab, then for the last slab
    column_pitch: int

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
    # One thread's workspace holds the patch, then the accumulator buffer. These fields count
    # floats.
    acc_buf_start: int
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
