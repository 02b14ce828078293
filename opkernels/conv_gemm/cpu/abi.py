"""The arguments that the launchers hand to the CPU's GEMM kernels."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._kernels.conv.cpu.abi import Blocks, Layer


class Arguments(NamedTuple):
    layer: Layer  # with no `stage`, the source is read in place; with no `write`, tiles finish
    blocks: Blocks
    weights: Floats  # (groups, panels, depth, tile width); pairs of int16 for uint8
    offsets: Longs  # of each step's input in the patch: for a whole slab, and then for the last
    column_pitch: int

    # See cpu_blocking.py
    slab: int
    slab_steps: int
    steps: int
    chunk: int
    panels: int
    block_panels: int
    pixel_blocks: int
    panel_blocks: int
    weights_dominate: int  # if so, neighbouring tasks share weights; if not, pixels

    # One thread's workspace, in floats: two tables with a word for each pixel, and then these
    slots: int  # a block's pixels, and room for a tile or a square that overhangs them
    sums_pitch: int  # between pixels; 0 if each tile finishes at once, and all use one place
    sums_start: int
    patch_start: int
    share: int


class PlanarArguments(NamedTuple):
    """For cpu_planar_kernel.py."""

    layer: Layer
    weights: Floats  # (groups, panels, depth, tile height)
    chunk: int
    panels: int
    block_panels: int
    block_pixels: int
    panel_blocks: int
    pixel_blocks: int  # in an image
    # One thread's workspace, in floats: the patch, and then the sums between chunks
    sums_start: int
    share: int


class RowArguments(NamedTuple):
    """For cpu_row_kernel.py."""

    layer: Layer
    weights: Floats  # (panels, depth, panel), or float16
    panel: int
    width: int  # of a task's part of it
    chunk: int
    # One thread's workspace, in floats: a word for each input, and then these
    values_start: int
    sums_start: int
    share: int
