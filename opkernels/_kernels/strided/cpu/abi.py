"""The arguments that cpu.py hands to cpu_kernel.py."""

from typing import NamedTuple

from opkernels._backends.cpu.abi import Floats, Longs
from opkernels._kernels.strided.copies import MAX_SOURCES

LANES, SQUARE = 16, 8
TILE = 1024  # floats, at most
TILE_PITCH = TILE + 2 * LANES
# A thread's workspace, in words: where each walk starts, and then a tile for each source
WALK_WORDS = 16
SHARE = WALK_WORDS + MAX_SOURCES * TILE_PITCH // 2


class Arguments(NamedTuple):
    # The box is `sheets` of rows by columns, and a task takes a block of each of the three.
    sheets: int
    rows: int
    columns: int
    block_sheets: int
    block_rows: int
    block_columns: int
    axes: int  # that the sheets are counted along
    sizes: Longs

    views: int
    starts: Longs  # one of each of these for each walk
    row_steps: Longs
    column_steps: Longs
    steps: Longs  # (axes, views)

    ops: int  # See `Copy.encoded_chain`.
    functions: Longs
    taken: Longs
    values: Floats  # a vector of each
